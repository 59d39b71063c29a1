"""How many cells a rollout step may refine, and which."""

import copy
import dataclasses
from dataclasses import dataclass, field
from typing import Any

import gin
import tensorflow as tf

from rlseg.data.resize_config import ResizeConfig
from rlseg.nn.shapes import Size, ceil_divide, get_shape
from rlseg.parts import Mode
from rlseg.utils.errors import check_argument

UNAVAILABLE = -1e9  # the score of a cell that cannot be selected
_COUNT_MULTIPLE = 32


@gin.configurable(denylist=["mode"])
@dataclass(frozen=True)
class Budget:
    """Divides the refinement of a fraction of the cells among the rollout's steps.

    Attributes:
        share: The fraction of cells to refine.
        steps: The number of steps in training.
        priced: Whether inference selects cells by a score threshold, so that `share` is a mean over
            images. Training crops always take a fixed number, which keeps their shapes static.
        most_in_a_crop: A limit on that number. At a downsample factor of z, a cell counts z * z times.
        fit: The resize configuration, which determines the downsample factor.
        mode: Set by the rollout.
    """

    share: float = 0.25
    steps: int = 2
    priced: bool = True
    most_in_a_crop: int | None = None
    fit: ResizeConfig = field(default_factory=ResizeConfig)
    mode: Mode = Mode.TRAINING

    def __post_init__(self) -> None:
        check_argument(0 <= self.share <= 1, f"LOOK_SHARE must be from 0 to 1, not {self.share!r}.")

    @property
    def uses_threshold(self) -> bool:
        """Whether cells are selected by score threshold, and not by top-k."""
        return self.priced and self.mode is Mode.INFERENCE

    def count_cells(self, grid: tf.Tensor) -> Size:
        """Returns k for one step's top-k selection in `grid` [batch, rows, columns]."""
        _, rows, columns = get_shape(grid)
        count = ceil_divide(rows * columns * round(1000 * self.share), 1000 * max(self.steps, 1))
        # At least 1, so that no later operation has to handle empty tensors.
        if self.mode is Mode.INFERENCE:
            return tf.maximum(count, 1)
        max_count = (
            self.most_in_a_crop // self.fit.downsample_factor**2 if self.most_in_a_crop else count
        )
        return max(min(count, max_count), 1)

    def find_top_scores(self, scores: tf.Tensor, count: Size = None) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns each image's `count` highest scores and their flat indices, as [batch, count]."""
        batch_size, rows, columns = get_shape(scores)
        count = self.count_cells(scores) if count is None else count
        return tuple(tf.math.top_k(tf.reshape(scores, [batch_size, rows * columns]), count))

    def list_selected_cells(self, actions: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Lists each image's cells with action 0, padded to one length.

        Returns:
            A mask that is 0.0 for padding, and the cells' flat indices, both [batch, count].
        """
        selected = 1 - actions
        count = None
        if self.uses_threshold:
            count = tf.maximum(tf.reduce_max(tf.reduce_sum(selected, [1, 2])), 1)
            # cuDNN and oneDNN prepare their kernels again for each new count.
            count = ceil_divide(count, _COUNT_MULTIPLE) * _COUNT_MULTIPLE
            count = tf.minimum(count, tf.size(selected[0]))
        return self.find_top_scores(tf.cast(selected, tf.float32), count)

    def select_top_k(self, scores: tf.Tensor) -> tf.Tensor:
        """Returns actions [batch, rows, columns] that refine a fixed number of available cells."""
        min_score = self.find_top_scores(scores)[0][:, -1:, None]
        selected = (scores >= min_score) & (scores > UNAVAILABLE / 2)
        return 1 - tf.cast(selected, tf.int32) * int(self.share > 0)

    def select_above(
        self, threshold: tf.Tensor, scores: tf.Tensor, unrefined_mask: tf.Tensor
    ) -> tf.Tensor:
        """Returns actions that refine the cells whose scores exceed `threshold`, possibly none.

        The first step takes only the best 1 / `steps` of them, so that later steps see its results.
        """
        above_counts = tf.reduce_sum(tf.cast(scores > threshold, tf.int32), [1, 2])
        is_first_step = tf.reduce_min(unrefined_mask, [1, 2])
        counts = ceil_divide(above_counts, 1 + is_first_step * (max(self.steps, 1) - 1))
        top_scores = self.find_top_scores(scores, tf.maximum(tf.reduce_max(counts), 1))[0]
        is_selected = tf.range(get_shape(top_scores)[1]) < counts[:, None]
        min_scores = tf.reduce_min(tf.where(is_selected, top_scores, -UNAVAILABLE), 1)
        return tf.cast(scores < min_scores[:, None, None], tf.int32)


class Budgeted:
    """A mixin that implements `ModeDependent` for a component with a `budget`."""

    budget: Any

    def with_mode(self, mode: Mode) -> Any:
        component = copy.copy(self)
        if self.budget:
            component.budget = dataclasses.replace(self.budget, mode=mode)
        return component
