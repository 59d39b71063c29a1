"""A pretrained backbone family from outside the package. custom_family.gin imports it.

Its checkpoints are safetensors files that hold one strided convolution in PyTorch's layout.
"""

import gin
import tensorflow as tf

from rlseg.backbones.pretrained import BackboneSpec, Pretrained
from rlseg.backbones.registry import BackboneFamily, register_family
from rlseg.nn.inputs import standardise
from rlseg.nn.layers import BiasedConv
from rlseg.nn.resampling import Geometry, pool
from rlseg.parts import Backbone
from rlseg.utils.errors import check_argument


class PatchEmbeddingSpec(BackboneSpec, frozen=True, tag="patch_embedding"):
    patch_size: int
    width: int


@gin.configurable(denylist=["scope", "spec", "frozen"])
class PatchEmbedding(Backbone):
    """Projects each patch of pixels to a feature vector."""

    def __init__(self, scope, spec, frozen):
        check_argument(
            isinstance(spec, PatchEmbeddingSpec), "PatchEmbedding needs matching --weights."
        )
        self.geometry = Geometry(stride=spec.patch_size, aligned=False, multiple=spec.patch_size)
        self.channels = [spec.width, spec.width]
        self.dtype = scope.arithmetic.dtype
        scope = scope.freeze(frozen) / "projection"
        self.projection = BiasedConv(scope, 1, spec.patch_size**2 * 3, spec.width)
        self.restored = [scope.path]  # the checkpoint must provide these variables

    def encode(self, images, training):
        padded = self.geometry.pad(standardise(images))
        patches = tf.nn.space_to_depth(padded, self.geometry.stride)
        return [tf.nn.relu(self.projection(tf.cast(patches, self.dtype)))]

    def stack(self, encoded):
        return [*encoded, *pool(encoded[0], (1,))]


def translate_state(path, state, config):
    """Returns the arrays under the network's variable names, or None for another family's file."""
    if state.keys() != {"projection.weight", "projection.bias"}:
        return None
    kernel = state["projection.weight"]
    width, _, patch_size, _ = kernel.shape
    arrays = {
        "backbone/projection/kernel": kernel.transpose(2, 3, 1, 0).reshape(1, 1, -1, width),
        "backbone/projection/bias": state["projection.bias"],
    }
    spec = PatchEmbeddingSpec(family="patch embedding", patch_size=patch_size, width=width)
    return Pretrained(path, spec, arrays)


register_family(
    BackboneFamily(
        spec_type=PatchEmbeddingSpec,
        network=PatchEmbedding,
        translate_state=translate_state,
        hub_pattern=r"my-organization/patch-embedding-\w+",
    )
)
