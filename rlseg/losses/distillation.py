"""Distillation losses on a frozen teacher's final prediction and features.

Both losses are sums over the teacher's grids, scaled to count pixels.
"""

from typing import NamedTuple

import gin
import numpy as np
import tensorflow as tf

from rlseg.data.label_values import IGNORED, PADDING
from rlseg.nn.feature_stack import FeatureStack
from rlseg.nn.layers import Conv
from rlseg.nn.resampling import (
    build_interpolation_matrix,
    compute_source_positions,
    resample_columns,
    resample_rows,
)
from rlseg.nn.scope import Scope
from rlseg.parts import HeadSpec
from rlseg.targets import Targets
from rlseg.utils.errors import check_argument, check_number


class TeacherOutputs(NamedTuple):
    """The teacher's outputs for a batch, on the teacher's grid."""

    logits: tf.Tensor
    features: tf.Tensor
    unrefined_mask: tf.Tensor  # 1 for a cell that its policy never marked uncertain


@gin.configurable(denylist=["scope", "student", "teacher"])
class Distillation:
    """Computes the losses between a student and its teacher.

    Args:
        temperature: The softmax temperature of the channel-wise divergence.
        prediction_weight: The weight of the divergence from the teacher's prediction: channel-wise
            over each image, and pixel-wise where there is no label.
        imitation_weight: The weight of the squared distance between the teacher's standardised
            features and an adapter's projection of the student's. At 0 there is no adapter.
    """

    def __init__(
        self,
        scope: Scope,
        student: HeadSpec,
        teacher: HeadSpec,
        *,
        temperature: float = 2.0,
        prediction_weight: float = 1.0,
        imitation_weight: float = 1.0,
    ) -> None:
        check_number("Distillation.prediction_weight", prediction_weight)
        check_number("IMITATION_WEIGHT", imitation_weight)
        check_argument(temperature > 0, "Distillation.temperature must be above 0.")
        self.student = student
        self.teacher = teacher
        self.temperature = temperature
        self.weights = {"teacher": prediction_weight, "imitation": imitation_weight}
        self.adapter = [
            Conv(scope / f"part{index}", 1, channels, teacher.channels[0], std=0.01)
            for index, channels in enumerate(student.channels if imitation_weight else ())
        ]

    def __call__(
        self,
        features: FeatureStack,
        logits: tf.Tensor,
        teacher_outputs: TeacherOutputs,
        labels: tf.Tensor,
    ) -> dict[str, tf.Tensor]:
        """Returns the unweighted losses by name. They include unlabelled pixels, but not padding."""
        targets = Targets.from_labels(
            self.teacher.geometry, self.teacher.subcells, labels, np.ones(1)
        )
        image_size = labels.shape[1:]
        student_log_probs, teacher_log_probs = map(
            tf.nn.log_softmax,
            (
                self._resample_to_teacher_grid(teacher_outputs.logits, logits, image_size),
                teacher_outputs.logits,
            ),
        )
        unlabelled_mask = tf.cast(targets.under_logits == IGNORED, tf.float32)
        valid_mask = tf.cast(targets.under_logits != PADDING, tf.float32)
        divergence = tf.reduce_sum(
            _kl_divergence(student_log_probs, teacher_log_probs) * unlabelled_mask
        )
        divergence += _channelwise_kl_divergence(
            student_log_probs, teacher_log_probs, valid_mask, self.temperature
        )
        sums = {"teacher": divergence / self.teacher.subcells**2}
        if self.adapter:
            adapted = sum(
                self._resample_to_teacher_grid(
                    teacher_outputs.features, tf.cast(conv(x), tf.float32), image_size
                )
                for conv, x in zip(self.adapter, features, strict=True)
            )
            distance = tf.reduce_mean(tf.square(adapted - teacher_outputs.features), -1)
            sums["imitation"] = tf.reduce_sum(
                distance * compute_imitation_mask(teacher_outputs, targets)
            )
        return {name: total * self.teacher.geometry.stride**2 for name, total in sums.items()}

    def _resample_to_teacher_grid(
        self, teacher_map: tf.Tensor, x: tf.Tensor, image_size: tf.TensorShape
    ) -> tf.Tensor:
        """Samples the student's `x` at the points of `teacher_map`. The models pad differently."""
        student_geometry = self.student.geometry
        teacher_geometry = self.teacher.geometry
        for axis, resample in ((2, resample_columns), (1, resample_rows)):
            length = image_size[axis - 1]
            source_size = x.shape[axis]
            target_size = teacher_map.shape[axis]
            pixels = compute_source_positions(
                tf.range(target_size),
                teacher_geometry.padded(length),
                target_size,
                teacher_geometry.aligned,
            )
            positions = compute_source_positions(
                pixels, source_size, student_geometry.padded(length), student_geometry.aligned
            )
            x = resample(build_interpolation_matrix(positions, source_size), x)
        return x


def compute_imitation_mask(teacher_outputs: TeacherOutputs, targets: Targets) -> tf.Tensor:
    """Returns [batch, rows, columns]: 1.0 where the teacher was uncertain or a boundary is near.

    Near means within one logit of the cell, so all of a small object counts. Unlabelled points use
    the teacher's prediction.
    """
    labels = targets.under_logits
    classes = tf.where(labels >= 0, labels, tf.argmax(teacher_outputs.logits, -1, tf.int32))
    subcells = labels.shape[1] // targets.inside.shape[1]
    max_class, negated_min_class = (
        tf.nn.max_pool2d(tf.cast(x, tf.float32)[..., None], subcells + 2, subcells, "SAME")[..., 0]
        for x in (classes, -classes)
    )
    mask = (max_class + negated_min_class > 0) | (teacher_outputs.unrefined_mask == 0)
    return tf.cast(mask, tf.float32) * targets.inside


def _kl_divergence(student_log_probs: tf.Tensor, teacher_log_probs: tf.Tensor) -> tf.Tensor:
    """Returns KL(teacher || student) over the last axis."""
    return tf.reduce_sum(tf.exp(teacher_log_probs) * (teacher_log_probs - student_log_probs), -1)


def _channelwise_kl_divergence(
    student_log_probs: tf.Tensor,
    teacher_log_probs: tf.Tensor,
    valid_mask: tf.Tensor,
    temperature: float,
) -> tf.Tensor:
    """Compares each class's spatial distribution, so that small and large classes count equally.

    After Shu et al., "Channel-wise Knowledge Distillation for Dense Prediction", 2021.
    """
    batch_size = student_log_probs.shape[0]
    class_count = student_log_probs.shape[-1]
    flat_mask = tf.reshape(valid_mask, [batch_size, 1, -1])

    def normalize_spatially(x: tf.Tensor) -> tf.Tensor:
        class_maps = tf.transpose(tf.reshape(x, [batch_size, -1, class_count]), [0, 2, 1])
        return tf.nn.log_softmax(class_maps * (flat_mask / temperature) - 1e4 * (1 - flat_mask))

    image_losses = tf.reduce_mean(
        _kl_divergence(
            normalize_spatially(student_log_probs), normalize_spatially(teacher_log_probs)
        ),
        1,
    )
    return temperature**2 * tf.reduce_sum(image_losses * tf.reduce_sum(flat_mask, [1, 2]))
