"""Loads the run that `--teacher` specifies, for distillation."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import gin
import tensorflow as tf

from rlseg.data.labels.classes import Classes
from rlseg.losses.distillation import Distillation, TeacherOutputs
from rlseg.model import ADAPTER, Model
from rlseg.nn.resampling import resize
from rlseg.parts import Mode
from rlseg.rl.rollout import Rollout
from rlseg.runs.saved_run import SavedRun, read_run
from rlseg.runs.trained_run import TrainedRun
from rlseg.utils.errors import check_argument


@gin.configurable
class Teacher:
    """Computes distillation targets for the student's crops with another run's frozen model.

    Args:
        path: A run directory or one of its checkpoints.
        unlabelled_dir: A directory of additional images for the teacher to label.
        distillation: Builds the distillation loss. It is required if and only if `path` is set.
    """

    def __init__(
        self,
        path: str | None = None,
        unlabelled_dir: str | None = None,
        distillation: Callable[..., Distillation] | None = None,
    ) -> None:
        check_argument(
            path or not distillation,
            "distill.gin needs --teacher RUN_DIR. student.gin trains the same model without one.",
        )
        check_argument(distillation or not path, "--teacher needs --gin_file distill.gin as well.")
        check_argument(
            path or not unlabelled_dir, "--unlabelled_dir needs a --teacher to label it."
        )
        self.run: SavedRun | None = read_run(Path(path)) if path else None
        self.unlabelled_dir = Path(unlabelled_dir) if unlabelled_dir else None
        self._distillation = distillation

    def build_distillation_loss(self, student: Model, classes: Classes) -> Distillation | None:
        """Loads the teacher's model and returns the loss, or None if there is no teacher."""
        if self.run is None or self._distillation is None:
            return None
        check_argument(
            self.run.classes.names == classes.names,
            f"The teacher has {self.run.classes}, but this data has {classes}. "
            "--teacher must be a run that was trained on the same classes.",
        )
        self.trained = TrainedRun(
            self.run.run_directory.path, compute_config=student.compute_config
        )
        self.trained.model.load(self.run.arrays)
        model = self.trained.model
        teacher_spec = dataclasses.replace(
            model.head_spec, geometry=model.backbone.geometry, zoom=1
        )
        check_argument(student.downsample_factor == 1, "A student needs LOOK_DETAIL = 1.")
        return self._distillation(student.scope / ADAPTER, student.head_spec, teacher_spec)

    def compute_outputs(self, images: tf.Tensor) -> TeacherOutputs:
        return compute_teacher_outputs(
            self.trained.model, images, self.trained.inference_config.steps
        )


def compute_teacher_outputs(model: Model, images: tf.Tensor, steps: int) -> TeacherOutputs:
    """Returns the targets for `images` [batch, height, width, 3], after `steps` rollout steps."""
    if model.downsample_factor > 1:  # the teacher trained at a higher resolution
        height, width = (size * model.downsample_factor for size in images.shape[1:3])
        images = resize(tf.cast(images, tf.float32), height, width, aligned=False)
    rollout = Rollout(model, Mode.TEACHING)
    features = rollout.compute_features(images)
    logits, actions = rollout.predict_steps(images, steps, features)
    unrefined_mask = tf.reduce_min([tf.ones(features[0].shape[:3], tf.int32), *actions], 0)
    return TeacherOutputs(logits[-1], _standardize_cells(features[0]), unrefined_mask)


def _standardize_cells(features: tf.Tensor) -> tf.Tensor:
    """Standardizes each cell over its channels, so that one loss weight suits any teacher."""
    float32_features = tf.cast(features, tf.float32)
    mean, variance = tf.nn.moments(float32_features, [-1], keepdims=True)
    return (float32_features - mean) * tf.math.rsqrt(variance + 1e-6)
