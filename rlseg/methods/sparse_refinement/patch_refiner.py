"""A refiner that reads the image again, only in the cells that are marked uncertain."""

import gin
import tensorflow as tf

from rlseg.methods.budget import Budget, Budgeted
from rlseg.nn.cells import CellSelection, crop_margin
from rlseg.nn.feature_stack import FeatureStack
from rlseg.nn.inputs import standardise
from rlseg.nn.layers import BiasedConv, OutputConv
from rlseg.nn.resampling import build_bilinear_matrix, resample_columns, resample_rows
from rlseg.nn.rng import StatelessRng
from rlseg.nn.scope import Scope
from rlseg.nn.shapes import get_shape
from rlseg.parts import HeadSpec, Refiner
from rlseg.utils.errors import check_argument

_KEY_WIDTH = 16


@gin.configurable("CloserLook", denylist=["scope", "spec", "starts_at_zero"])
class PatchRefiner(Budgeted, Refiner):
    """Corrects each subcell of a selected cell, from a patch around the cell.

    Each subcell averages the predictions of similar subcells in the patch, which moves class borders
    onto the image's edges. A small convolutional network gates these votes and adds a correction.

    Args:
        budget: Determines the number of cells per step.
        width: The network's width.
        margin: The number of subcells by which the patch extends beyond the cell.
    """

    def __init__(
        self,
        scope: Scope,
        spec: HeadSpec,
        starts_at_zero: bool,
        *,
        budget: Budget = gin.REQUIRED,
        width: int = 32,
        margin: int = 4,
    ) -> None:
        self.spec = spec
        self.budget = budget
        self.margin = margin
        self.subcells = spec.subcells
        self.subcell_size = spec.geometry.stride // spec.subcells
        check_argument(
            self.subcell_size * spec.subcells == spec.geometry.stride == spec.geometry.multiple,
            "CloserLook needs the DINOv2 backbone, with a stride that Model.subcells divides.",
        )
        check_argument(
            1 < margin <= spec.subcells, "CloserLook.margin must be from 2 to Model.subcells."
        )
        pixel_channels = 3 * self.subcell_size**2
        self.features = BiasedConv(scope / "prepared", 1, spec.channels[0], width, std=0.02)
        self.pixels = BiasedConv(scope / "pixels", 1, 2 * pixel_channels, width, std=0.15)
        self.context = BiasedConv(scope / "context", 1, spec.classes, width, std=0.6)
        self.keys = BiasedConv(scope / "keys", 1, pixel_channels + width, _KEY_WIDTH, std=0.1)
        self.position_bias = scope.constant(
            "nearness", (self.subcells**2, (self.subcells + 2 * margin) ** 2), 0
        )
        self.conv = BiasedConv(scope / "conv", 3, width, width, padded=False)
        self.gates = OutputConv(scope / "gates", width, 2, bias=True, std=0.0)
        std = 0.0 if starts_at_zero else 0.01
        self.output = OutputConv(scope / "output", width, spec.classes, bias=False, std=std)

    def prepare(self, features: FeatureStack, images: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        pixels = tf.nn.space_to_depth(
            self.spec.geometry.pad(standardise(images)), self.subcell_size
        )
        return self.features(features[0]), pixels

    def __call__(
        self,
        prepared: tuple[tf.Tensor, tf.Tensor],
        base: tf.Tensor,
        logits: tf.Tensor,
        actions: tf.Tensor,
        rng: StatelessRng | None,
    ) -> tf.Tensor:
        features, pixels = prepared
        subcells = self.subcells
        margin = self.margin
        valid_mask, indices = self.budget.list_selected_cells(actions)
        cells = CellSelection(indices, *get_shape(actions)[1:])
        resize_matrix = build_bilinear_matrix(3, 3 * subcells, False)[
            subcells - margin : 2 * subcells + margin
        ]
        delta = self._compute_correction(
            resample_rows(
                resize_matrix, resample_columns(resize_matrix, cells.gather_patches(features, 1, 1))
            ),
            cells.gather_patches(tf.stop_gradient(pixels), subcells, margin),
            tf.nn.softmax(cells.gather_patches(tf.stop_gradient(logits), subcells, margin)),
        )
        # Keeps the previous steps' corrections, without a gradient through them.
        previous_logits = base + tf.stop_gradient(logits - base)
        return previous_logits + cells.scatter_patches(
            delta * tf.reshape(valid_mask, [-1, 1, 1, 1]), logits
        )

    def _compute_correction(
        self, features: tf.Tensor, pixels: tf.Tensor, context: tf.Tensor
    ) -> tf.Tensor:
        """Returns the change in the logits of each patch's central cell."""
        dtype = features.dtype
        margin = self.margin
        contrast = tf.cast(normalize_contrast(pixels), dtype)
        pixels = tf.cast(pixels, dtype)
        x = features + self.pixels(tf.concat([pixels, contrast], -1))
        x = tf.nn.relu(x + self.context(tf.cast(context, dtype)))
        votes = self._compute_votes(
            tf.cast(self.keys(tf.concat([contrast, x], -1)), tf.float32), context
        )
        x = tf.nn.relu(self.conv(crop_margin(x, margin - 1)) + crop_margin(x, margin))
        vote_gate, prior_gate = tf.split(self.gates(x) + 1, 2, -1)
        log_prior = tf.math.log(crop_margin(context, margin) + 0.01)
        # The factors set each term's initial value and effective learning rate.
        return 3 * self.output(x) + 1.5 * vote_gate * (
            tf.math.log(votes + 0.01) - 0.7 * prior_gate * log_prior
        )

    def _compute_votes(self, keys: tf.Tensor, context: tf.Tensor) -> tf.Tensor:
        """Averages the patch's probabilities, weighted by exp(-|key - query|^2 / 2) and by position."""
        area = self.position_bias.shape[1]
        queries = tf.reshape(crop_margin(keys, self.margin), [-1, self.subcells**2, _KEY_WIDTH])
        keys = tf.reshape(keys, [-1, area, _KEY_WIDTH])
        similarity = (
            tf.matmul(queries, keys, transpose_b=True)
            - tf.reduce_sum(tf.square(keys), -1)[:, None] / 2
        )
        weights = tf.nn.softmax(similarity + 5 * self.position_bias)
        votes = weights @ tf.reshape(context, [-1, area, self.spec.classes])
        return tf.reshape(votes, [-1, self.subcells, self.subcells, self.spec.classes])


def normalize_contrast(patches: tf.Tensor) -> tf.Tensor:
    """Standardises each patch, so that an edge's contrast is independent of the illumination."""
    shape = patches.shape[1:]
    mean_colours = tf.reduce_mean(
        tf.reshape(tf.reduce_mean(patches, [1, 2]), [-1, shape[-1] // 3, 3]), 1
    )
    centred = patches - tf.tile(mean_colours, [1, shape[-1] // 3])[:, None, None]
    return centred * tf.math.rsqrt(tf.reduce_mean(tf.square(centred), [1, 2, 3], True) + 0.003)
