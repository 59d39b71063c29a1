"""A refiner for large images, which reads the full-resolution pixels of the selected cells."""

import math

import gin
import tensorflow as tf

from rlseg.methods.budget import Budget, Budgeted
from rlseg.methods.sparse_refinement.patch_refiner import normalize_contrast
from rlseg.nn.cells import CellSelection, average_cells, crop_margin
from rlseg.nn.feature_stack import FeatureStack
from rlseg.nn.inputs import IMAGENET_MEAN, IMAGENET_STD, standardise
from rlseg.nn.layers import BiasedConv, OutputConv, compute_he_std
from rlseg.nn.resampling import (
    build_interpolation_matrix,
    compute_source_positions,
    resample_columns,
    resample_rows,
)
from rlseg.nn.rng import StatelessRng
from rlseg.nn.scope import Scope
from rlseg.nn.shapes import get_shape
from rlseg.parts import HeadSpec, Looks, Refinement, Refiner
from rlseg.utils.errors import check_argument

_PADDING_VALUE = 116
_PROBABILITY_FLOOR = 0.01  # lets refinement override a confident error of the base head
_OUTPUT_SCALE = 3  # the U-Net's initial output is small
_MAX_FULL_RESOLUTION_CLASSES = 20  # with more, one logit per 2x2 pixels bounds the memory


@gin.configurable("SourceLook", denylist=["scope", "spec", "starts_at_zero"])
class HighResolutionRefiner(Budgeted, Refiner):
    """Predicts each pixel of a selected cell with a small U-Net, which also reads a margin around it.

    The features and the current prediction enter the U-Net at its second level.

    Args:
        budget: Determines the number of cells per step.
        widths: The widths of the three levels, at 1/2, 1/4 and 1/8 of the pixels' resolution.
    """

    def __init__(
        self,
        scope: Scope,
        spec: HeadSpec,
        starts_at_zero: bool,
        *,
        budget: Budget = gin.REQUIRED,
        widths: tuple[int, int, int] = (32, 48, 64),
    ) -> None:
        self.spec = spec
        self.budget = budget
        self.stride = spec.geometry.stride
        check_argument(
            self.stride == spec.geometry.multiple and self.stride % math.lcm(4, spec.subcells) == 0,
            "SourceLook needs DINOv2, and a cell size that is divisible by 4 and by Model.subcells.",
        )
        self.margin = 8 - self.stride % 8 // 2  # so that the patch size is divisible by 8
        self.upsample_factor = 2 if spec.classes <= _MAX_FULL_RESOLUTION_CLASSES else 1
        width1, width2, width3 = widths

        def create_conv(
            name: str, kernel_size: int, in_channels: int, out_channels: int, **options: bool
        ) -> BiasedConv:
            return BiasedConv(
                scope / name,
                kernel_size,
                in_channels,
                out_channels,
                std=compute_he_std(kernel_size, in_channels) * 0.7,
                **options,
            )

        self.features = BiasedConv(scope / "features", 1, spec.channels[0], width2, std=0.02)
        self.context = BiasedConv(scope / "context", 1, spec.classes, width2, std=0.5)
        self.down = [
            create_conv("down1", 1, 24, width1),
            create_conv("down2", 1, 4 * width1, width2),
        ]
        self.down.append(create_conv("down3", 1, 4 * width2, width3))
        self.convs = [create_conv(f"conv{n}", 3, width, width) for n, width in enumerate(widths, 1)]
        self.up = [
            create_conv("up2", 1, width3, 4 * width2),
            create_conv("up1", 1, width2, 4 * width1),
        ]
        self.merge = create_conv("merge2", 3, width2, width2)
        self.final_conv = create_conv("merge1", 3, width1, width1, padded=False)
        out_channels = self.upsample_factor**2 * spec.classes
        std = 0.0 if starts_at_zero else 0.01
        self.output = OutputConv(scope / "output", width1, out_channels, bias=True, std=std)

    def prepare(self, features: FeatureStack, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return self.features(features[0]), self.spec.geometry.pad(images, _PADDING_VALUE)

    def __call__(
        self,
        prepared: tuple[tf.Tensor, tf.Tensor],
        base: tf.Tensor,
        logits: tf.Tensor,
        actions: tf.Tensor,
        rng: StatelessRng | None,
    ) -> Refinement:
        features, images = prepared
        subcells = self.spec.subcells
        base = tf.stop_gradient(base)
        logits = tf.stop_gradient(logits)
        valid_mask, indices = self.budget.list_selected_cells(actions)
        cells = CellSelection(indices, *get_shape(actions)[1:])
        pixels = cells.gather_patches(
            images, self.stride, self.margin, math.gcd(self.stride, self.margin)
        )
        context = tf.nn.softmax(cells.gather_patches(logits, subcells, subcells))
        context = self.context(
            tf.cast(self._resample_patches(context, 4, self.margin), features.dtype)
        )
        context += self._resample_patches(cells.gather_patches(features, 1, 1), 4, self.margin)
        base_patches = cells.gather_patches(base, subcells, subcells)
        before, prior = (
            self._resample_patches(x, 2 // self.upsample_factor, 0)
            for x in (base_patches, tf.math.log(tf.nn.softmax(base_patches) + _PROBABILITY_FLOOR))
        )
        after = prior + _OUTPUT_SCALE * self._run_unet(pixels, context)

        # The next step's policy and refiner read this step's result.
        refined_logits = average_cells(tf.stop_gradient(after), after.shape[1] // subcells)
        delta = refined_logits - cells.gather_patches(logits, subcells, 0)
        logits += cells.scatter_patches(delta * tf.reshape(valid_mask, [-1, 1, 1, 1]), logits)
        shape = [*get_shape(indices), *after.shape[1:]]
        patch_logits = Looks(
            indices, valid_mask, tf.reshape(before, shape), tf.reshape(after, shape)
        )
        return Refinement(logits, patch_logits)

    def _run_unet(self, pixels: tf.Tensor, context: tf.Tensor) -> tf.Tensor:
        """Returns the change in the logits of each patch's central cell."""
        relu = tf.nn.relu
        downsample = tf.nn.space_to_depth
        upsample = tf.nn.depth_to_space
        x = standardise(downsample(pixels, 2), IMAGENET_MEAN * 4, IMAGENET_STD * 4)
        x = tf.cast(tf.concat([x, normalize_contrast(x)], -1), context.dtype)
        level1 = relu(self.convs[0](relu(self.down[0](x))))
        level2 = relu(self.down[1](downsample(level1, 2)) + context)
        level2 += relu(self.convs[1](level2))
        level3 = relu(self.convs[2](relu(self.down[2](downsample(level2, 2)))))
        level2 = relu(self.merge(relu(level2 + upsample(self.up[0](level3), 2))))
        level1 = crop_margin(relu(level1 + upsample(self.up[1](level2), 2)), self.margin // 2 - 1)
        delta = self.output(relu(self.final_conv(level1)))
        return upsample(delta, 2) if self.upsample_factor > 1 else delta

    def _resample_patches(self, patches: tf.Tensor, step: int, margin: int) -> tf.Tensor:
        """Resamples patches of 3x3 cells to the central cell and `margin`, at every `step` pixels."""
        pixels = tf.range(self.stride - margin, 2 * self.stride + margin, step)
        centres = tf.cast(pixels, tf.float32) + (step - 1) / 2
        point_count = patches.shape[1]
        matrix = build_interpolation_matrix(
            compute_source_positions(centres, point_count, 3 * self.stride, False), point_count
        )
        return resample_rows(matrix, resample_columns(matrix, patches))
