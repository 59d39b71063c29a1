"""A DINOv2 vision transformer (Oquab et al., 2023) with a small trainable neck."""

from collections.abc import Sequence

import gin
import tensorflow as tf

from rlseg.backbones.dinov2.layers import Dense, LayerNorm, TransformerLayer
from rlseg.backbones.dinov2.spec import TransformerSpec
from rlseg.backbones.dinov2.windows import WindowAxis, WindowLayout
from rlseg.backbones.pretrained import BackboneSpec
from rlseg.nn.feature_stack import FeatureStack, PyramidPooling
from rlseg.nn.inputs import standardise
from rlseg.nn.layers import ConvNorm
from rlseg.nn.norms import GroupNorm
from rlseg.nn.resampling import (
    Geometry,
    build_antialiased_bicubic_matrix,
    build_bicubic_matrix,
    resample_columns,
    resample_rows,
    resize,
)
from rlseg.nn.scope import Scope
from rlseg.nn.shapes import get_shape
from rlseg.parts import Backbone
from rlseg.utils.errors import UserError, check_argument, check_integer


@gin.configurable(denylist=["scope", "spec", "frozen"])
class DINOv2(Backbone):
    """The backbone of `fast.gin`: a transformer, whose selected layers feed a neck.

    Args:
        stride: A cell's size in pixels. The image is resized so that a cell fills a patch.
        layers: The layers whose outputs feed the neck, as negative indices.
        width: The neck's width.
        window: The maximum size of an attention window in cells, or None for global attention.
        tuned_layers: How many of the last layers train if BACKBONE_LR_RATIO is above 0, or None for all.
        layer_decay: The ratio of each tuned layer's learning rate to the next layer's.
    """

    def __init__(
        self,
        scope: Scope,
        spec: BackboneSpec | None,
        frozen: bool,
        *,
        stride: int = 14,
        layers: Sequence[int] = (-7, -4, -1),
        width: int = 128,
        window: int | None = None,
        tuned_layers: int | None = 4,
        layer_decay: float = 0.85,
    ) -> None:
        if not isinstance(spec, TransformerSpec):
            raise UserError(
                "The DINOv2 backbone needs DINOv2 weights, such as --weights facebook/dinov2-small. "
                "For a ResNet or PSPNet, start from camvid.gin or ade20k.gin."
            )
        check_integer("DINOv2.stride", stride, 2)
        check_integer("DINOv2.window", 2 if window is None else window, 2)
        check_integer("DINOv2.tuned_layers", 1 if tuned_layers is None else tuned_layers, 1)
        check_argument(0 < layer_decay <= 1, "DINOv2.layer_decay must be above 0 and at most 1.")
        check_argument(
            layers and all(-spec.depth <= layer < 0 for layer in layers),
            f"DINOv2.layers must be from -{spec.depth} to -1.",
        )
        self.spec = spec
        self.dtype = scope.arithmetic.dtype
        self.window = window
        self.output_indices = [spec.depth + layer for layer in layers]
        self.geometry = Geometry(stride, aligned=False, multiple=stride)

        vit_scope = scope.freeze() / "transformer"
        token_width = spec.width
        last_index = max(self.output_indices)
        tuned_indices = () if frozen else range(last_index + 1)[-(tuned_layers or 0) :]
        self.patch_embedding = Dense(vit_scope / "patches", spec.patch**2 * 3, token_width)
        self.prefix_tokens = vit_scope.constant(
            "first_token", (1, 1 + spec.registers, token_width), 0
        )
        self.positions = vit_scope.constant("positions", (1, spec.grid, spec.grid, token_width), 0)
        self.layers = [
            TransformerLayer(
                vit_scope.freeze(index not in tuned_indices) / f"layer{index}", token_width
            )
            for index in range(spec.depth)
        ][: last_index + 1]
        self.norm = LayerNorm(vit_scope / "norm", token_width)
        self.restored = [vit_scope.path]
        self.layer_rates = {
            f"{vit_scope.path}layer{index}/": layer_decay ** (last_index - index)
            for index in tuned_indices
        }

        self.neck = ConvNorm(scope / "neck", GroupNorm, 1, token_width * len(layers), width)
        self.pyramid = PyramidPooling(scope / "pyramid", GroupNorm, width, max(width // 4, 16))
        # These train with the base head, even when they come from another run.
        self.neck_names = (f"{scope.path}neck/", f"{scope.path}pyramid/")
        self.channels = [width, *self.pyramid.channels]

    def encode(self, images: tf.Tensor, training: bool) -> list[tf.Tensor]:
        grid = self._embed_patches(images)
        windows = WindowLayout(
            *(WindowAxis.from_length(length, self.window) for length in get_shape(grid)[1:3])
        )
        x = windows.partition_grid(grid) + self._interpolate_positions(windows)
        window_count, _, _, width = get_shape(x)
        prefix_length = self.prefix_tokens.shape[1]
        prefix_tokens = tf.tile(self.prefix_tokens, [window_count, 1, 1])
        x = tf.concat([prefix_tokens, tf.reshape(x, [window_count, -1, width])], 1)
        outputs = []
        for layer in self.layers:
            x = layer(x)
            outputs.append(x)
        features = tf.concat(
            [self.norm(tf.reshape(outputs[index], [-1, width])) for index in self.output_indices], 1
        )
        features = tf.reshape(features, [window_count, -1, width * len(self.output_indices)])
        return [windows.merge_windows(tf.slice(features, [0, prefix_length, 0], [-1, -1, -1]))]

    def stack(self, encoded: list[tf.Tensor]) -> FeatureStack:
        x = tf.nn.relu(self.neck(encoded[0]))
        return [x, *self.pyramid(x)]

    def _embed_patches(self, images: tf.Tensor) -> tf.Tensor:
        """Returns each cell's token, as [batch, rows, columns, width]."""
        x = self.geometry.pad(standardise(images))
        patch_size = self.spec.patch
        batch_size, height, width, _ = get_shape(x)
        rows = height // self.geometry.stride
        columns = width // self.geometry.stride
        if self.geometry.stride != patch_size:
            x = resize(x, rows * patch_size, columns * patch_size, aligned=False)
        x = tf.transpose(
            tf.reshape(x, [batch_size * rows, patch_size, columns, patch_size * 3]), [0, 2, 1, 3]
        )
        x = self.patch_embedding(
            tf.cast(tf.reshape(x, [-1, patch_size * patch_size * 3]), self.dtype)
        )
        return tf.reshape(tf.cast(x, tf.float32), [batch_size, rows, columns, self.spec.width])

    def _interpolate_positions(self, windows: WindowLayout) -> tf.Tensor:
        # The models with registers were trained with antialiasing here.
        build_matrix = (
            build_antialiased_bicubic_matrix if self.spec.registers else build_bicubic_matrix
        )
        row_matrix, column_matrix = (build_matrix(self.spec.grid, axis.size) for axis in windows)
        return resample_columns(column_matrix, resample_rows(row_matrix, self.positions))
