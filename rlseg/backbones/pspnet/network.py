"""The PSPNet backbone: a ResNet and a pooling pyramid (Zhao et al., 2017)."""

from collections.abc import Sequence

import gin
import tensorflow as tf

from rlseg.backbones.pretrained import BackboneSpec
from rlseg.backbones.pspnet.resnet import ResNet
from rlseg.backbones.pspnet.spec import DEPTHS, ResNetSpec
from rlseg.backbones.registry import get_family
from rlseg.nn.feature_stack import PYRAMID_BINS, FeatureStack, PyramidPooling
from rlseg.nn.inputs import standardise
from rlseg.nn.norms import BatchNorm, FrozenBatchNorm, GroupNorm, Norm
from rlseg.nn.resampling import Geometry
from rlseg.nn.scope import Scope
from rlseg.parts import Backbone
from rlseg.utils.errors import UserError, check_argument, check_integer


@gin.configurable(denylist=["scope", "spec", "frozen"])
class PSPNet(Backbone):
    """The paper's backbone, at any depth and width.

    Restored weights keep their batch norm and can be frozen. New weights use group norm and train.

    Args:
        depth: The ResNet's depth, unless a checkpoint determines it.
        width: The width of the ResNet's first stage, unless a checkpoint determines it.
        width_multiplier: The fraction of its channels that every layer keeps.
        output_stride: 8, 16 or 32. By default, the checkpoint's.
        stages: The stages whose outputs are stacked as features. Later stages are not built.
        pyramid_width: The width of each branch of a new pyramid. By default, a quarter of its input's.
        batch_statistics: Whether a backbone that trains also updates its batch norm statistics.
    """

    def __init__(
        self,
        scope: Scope,
        spec: BackboneSpec | None,
        frozen: bool,
        *,
        depth: int = 50,
        width: int = 64,
        width_multiplier: float = 1,
        output_stride: int | None = None,
        stages: Sequence[int] = (4,),
        pyramid_width: int | None = None,
        batch_statistics: bool = True,
    ) -> None:
        if spec is not None and not isinstance(spec, ResNetSpec):
            raise UserError(f"PSPNet cannot load {spec}. {get_family(spec).usage_hint}")
        check_argument(
            depth in DEPTHS, f"PSPNet.depth must be one of {list(DEPTHS)}, not {depth!r}."
        )
        check_integer("PSPNet.width", width, 1)
        check_argument(
            0 < width_multiplier <= 1,
            f"WIDTH_MULTIPLIER must be above 0 and at most 1, not {width_multiplier!r}.",
        )
        check_argument(
            output_stride in (None, 8, 16, 32),
            f"PSPNet.output_stride must be 8, 16 or 32, not {output_stride!r}.",
        )
        check_argument(
            isinstance(stages, Sequence) and stages and set(stages) <= {1, 2, 3, 4},
            f"PSPNet.stages must list stages from 1 to 4, such as (2, 3), not {stages!r}.",
        )
        self.stages = sorted(set(stages))
        self.dtype = scope.arithmetic.dtype
        full_spec = spec or ResNetSpec("new", depth, width, stem=(width, width, width))
        self.spec = full_spec.scale_width(width_multiplier)
        self.narrowed = spec is not None and self.spec != spec
        self.uses_batch_statistics = bool(spec) and not frozen and batch_statistics
        restored_norm = BatchNorm if self.uses_batch_statistics else FrozenBatchNorm
        norm: Norm = restored_norm if spec else GroupNorm
        scope = scope.freeze(frozen and spec is not None)
        stride = output_stride or self.spec.output_stride
        self.resnet = ResNet(scope, norm, self.spec, stride, self.stages[-1])
        channels = [self.resnet.stages[stage - 1][-1].out_channels for stage in self.stages]

        if self.spec.pyramid_width:
            check_argument(
                self.stages == [4],
                f"This checkpoint's pyramid needs PSPNet.stages = (4,), not {stages!r}.",
            )
            # A 1x1 pool has one value per image, which is too few for batch statistics.
            branch_width = self.spec.pyramid_width
            self.pyramid = PyramidPooling(
                scope / "pyramid", FrozenBatchNorm, channels[-1], branch_width, PYRAMID_BINS
            )
        else:
            branch_width = pyramid_width or max(channels[-1] // 4, 16)
            pyramid_scope = scope.freeze(False) / "pyramid"
            self.pyramid = PyramidPooling(pyramid_scope, GroupNorm, channels[-1], branch_width)
        self.channels = channels + self.pyramid.channels
        multiple = self.resnet.stride if self.spec.pads_images else 1
        grid_stride = min(2 ** (self.stages[0] + 1), stride)
        self.geometry = Geometry(grid_stride, self.spec.aligned, multiple)

        stage_prefixes = [f"{scope.path}stage{number}/" for number in (1, 2, 3, 4)]
        restored_prefixes = [f"{scope.path}stem", *stage_prefixes[: self.stages[-1]]]
        unused_prefixes = stage_prefixes[self.stages[-1] :]
        if full_spec.pyramid_width:
            prefixes = restored_prefixes if self.spec.pyramid_width else unused_prefixes
            prefixes.append(f"{scope.path}pyramid/")
        self.restored = restored_prefixes
        self.left_out = unused_prefixes

    def encode(self, images: tf.Tensor, training: bool) -> list[tf.Tensor]:
        x = standardise(images, self.spec.mean, self.spec.std)
        x = self.geometry.pad(x[..., ::-1] if self.spec.bgr else x)
        outputs = self.resnet(tf.cast(x, self.dtype), training)
        return [outputs[stage - 1] for stage in self.stages]

    def stack(self, encoded: list[tf.Tensor]) -> FeatureStack:
        return encoded + self.pyramid(encoded[-1])
