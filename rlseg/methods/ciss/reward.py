"""The paper's reward."""

from dataclasses import dataclass

import gin
import tensorflow as tf

from rlseg.parts import Reward
from rlseg.targets import Targets


@gin.configurable
@dataclass(frozen=True)
class ContextReward(Reward):
    """Rewards a cell for the labels corrected around it, and for adopting a correct prediction.

    r = (M averaged over a window) + adopted_right * a * correct + uncertain * (1 - a), where M is +1
    where a step corrects a cell, -1 where it corrupts one, and `kept_right` where it stays correct.

    Attributes:
        window: The size of the averaging window, in cells.
        kept_right: The value of M for a cell that stays correct.
        adopted_right: The reward for adopting a correct prediction.
        uncertain: The reward for marking a cell uncertain.
    """

    window: int = 5
    kept_right: float = 0.5
    adopted_right: float = 0.4
    uncertain: float = 0.2

    def __call__(self, predicted: tf.Tensor, actions: tf.Tensor, targets: Targets) -> tf.Tensor:
        is_correct = tf.cast(predicted == targets.under_logits, tf.float32)
        before = is_correct[:-1]
        after = is_correct[1:]
        adopted = tf.cast(actions, tf.float32)
        change = after - before + self.kept_right * before * after
        valid_mask = targets.inside[None]
        local_change = tf.math.divide_no_nan(
            self._average_window(change), self._average_window(valid_mask)
        )
        return local_change + self.adopted_right * adopted * before + self.uncertain * (1 - adopted)

    def _average_window(self, x: tf.Tensor) -> tf.Tensor:
        pooled = tf.nn.avg_pool2d(tf.transpose(x, [1, 2, 3, 0]), self.window, 1, "SAME")
        return tf.transpose(pooled, [3, 0, 1, 2])
