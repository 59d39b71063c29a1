"""The reward of sparse refinement."""

from dataclasses import dataclass

import gin
import tensorflow as tf

from rlseg.nn.cells import average_cells
from rlseg.parts import Reward
from rlseg.targets import Targets


@gin.configurable
@dataclass(frozen=True)
class GainReward(Reward):
    """Rewards a cell with the step's approximate mIoU gain there, minus the cost of refinement.

    To first order, a class's IoU gains 1 / area from a true positive pixel, and loses IoU / area from
    a false positive. Class weights approximate 1 / area.

    Attributes:
        price: The cost of refining a cell.
        balance: The exponent of the inverse class frequency in the class weights.
        typical_iou: The IoU that is assumed for every class.
        largest: The magnitude at which a cell's gain is clipped.
    """

    price: float = 0.02
    balance: float = 0.75
    typical_iou: float = 0.6
    largest: float = 3.0

    def __call__(self, predicted: tf.Tensor, actions: tf.Tensor, targets: Targets) -> tf.Tensor:
        labels = targets.under_logits
        point_scores = tf.where(
            predicted == labels, 1.0, -self.typical_iou * tf.cast(labels >= 0, tf.float32)
        )
        point_scores *= targets.weights(predicted, self.balance)
        delta = tf.transpose(point_scores[1:] - point_scores[:-1], [1, 2, 3, 0])
        gain = tf.transpose(
            average_cells(delta, labels.shape[-1] // actions.shape[-1]), [3, 0, 1, 2]
        )
        gain = tf.clip_by_value(gain, -self.largest, self.largest)
        return gain - self.price * tf.cast(1 - actions, tf.float32)
