"""The loss of one batch, and its gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gin
import numpy as np
import tensorflow as tf

from rlseg.losses.distillation import Distillation, TeacherOutputs
from rlseg.losses.pixels import cross_entropy
from rlseg.model import ADAPTER, COMPONENT_NAMES, Model
from rlseg.nn.rng import StatelessRng
from rlseg.parts import Exploration, Mode, Reward, require_contract
from rlseg.rl.actor_critic import actor_critic
from rlseg.rl.backprop import Tensors, add_gradients, check_watched_variables
from rlseg.rl.episode import Episode, sum_statistics
from rlseg.rl.rollout import Rollout
from rlseg.rl.rollout_gradient import RolloutGradient
from rlseg.rl.user_scalars import capture_scalars
from rlseg.targets import Targets
from rlseg.utils.errors import check_integer


class LossCounts(NamedTuple):
    """The denominators of one rollout step's losses, over the global batch."""

    pixels: tf.Tensor
    cells: tf.Tensor


class BatchResult(NamedTuple):
    """One batch's contribution to a step. Results of devices and accumulated batches are added."""

    gradients: Tensors
    losses: Tensors
    sums: Tensors


@gin.configurable
@dataclass(frozen=True)
class Objective:
    """Runs a training rollout, and returns its losses and their gradients.

    Attributes:
        steps: The rollout's length, T.
        discount: The discount factor of the returns.
        reward: Computes each action's reward.
        pixel_loss: Sums the classification loss over pixels.
        policy_losses: Returns named sums over cells. A term of your own has a weight of 1.
        exploration: Chooses the actions instead of the policy, if it is set.
        value_weight: The weight of the critic's loss.
        entropy_weight: The weight of the policy's negative entropy.
        class_pixels: Each class's pixel count in the training data. Training sets it.
        distillation: Adds a teacher's losses on the features and base logits. Training sets it.
    """

    steps: int = 8
    discount: float = 0.9
    reward: Reward = gin.REQUIRED
    pixel_loss: Callable[..., tf.Tensor] = cross_entropy
    policy_losses: Callable[..., Tensors] = actor_critic
    exploration: Exploration | None = None
    value_weight: float = 1.0
    entropy_weight: float = 0.05
    class_pixels: Sequence[int] | None = None
    distillation: Distillation | None = None

    def __post_init__(self) -> None:
        check_integer("ROLLOUT_STEPS", self.steps, 0)
        require_contract(self.reward, Reward)

    def combine_losses(self, losses: dict[str, Any]) -> Any:
        """Returns the weighted sum of named losses, which are tensors or floats."""
        weights = {"value": self.value_weight, "negative_entropy": self.entropy_weight}
        weights |= self.distillation.weights if self.distillation else {}
        return sum(weights.get(name, 1.0) * loss for name, loss in losses.items())

    def count_targets(self, model: Model, labels: tf.Tensor) -> LossCounts:
        """Counts the labelled pixels and the valid cells of `labels` [batch, height, width]."""
        masks = labels >= 0, self._build_targets(model, labels).inside
        return LossCounts(*(tf.reduce_sum(tf.cast(mask, tf.int64)) for mask in masks))

    def __call__(
        self,
        model: Model,
        images: tf.Tensor,
        labels: tf.Tensor,
        rng: StatelessRng,
        counts: LossCounts,
        loss_scale: tf.Tensor | float = 1.0,
        encoded: Sequence[tf.Tensor] = (),
        teacher_outputs: Sequence[tf.Tensor] = (),
    ) -> tuple[BatchResult, Episode]:
        """Differentiates one batch.

        Args:
            model: The model to train.
            images: uint8 [batch, height, width, 3].
            labels: int16 [batch, height, width].
            rng: The source of dropout and of sampled actions.
            counts: The sum of `count_targets` over the global batch.
            loss_scale: Multiplies the gradients, but not the returned losses.
            encoded: The cached result of `model.encode(images)`, if there is one.
            teacher_outputs: Required with `distillation`.
        """
        rollout = Rollout(model, Mode.TRAINING)
        targets = self._build_targets(model, labels)
        with capture_scalars() as records:
            with tf.GradientTape() as tape:
                features = rollout.compute_features(images, encoded)
                context = rollout.compute_context(images, rng, features)
                teacher_losses = {}
                if self.distillation:
                    outputs = TeacherOutputs(*(tf.cast(x, tf.float32) for x in teacher_outputs))
                    area = tf.cast(
                        tf.maximum(counts.cells, 1) * model.geometry.stride**2, tf.float32
                    )
                    totals = self.distillation(features, context.logits, outputs, labels)
                    teacher_losses = {name: total / area for name, total in totals.items()}
                teacher_loss = tf.cast(self.combine_losses(teacher_losses), tf.float32) * loss_scale
            steps = RolloutGradient(self, rollout, context, targets, rng, counts, loss_scale)
            episode = steps.run_episode()
        gradients = _backpropagate_context(tape, teacher_loss, steps)
        packed_scalars = steps.packed_scalars + steps.user_scalars.pack(records)
        sums = sum_statistics(episode, targets) | steps.user_scalars.unpack(packed_scalars)
        return BatchResult(gradients, steps.losses | teacher_losses, sums), episode

    def _build_targets(self, model: Model, labels: tf.Tensor) -> Targets:
        counts = (
            np.ones(model.class_count) if self.class_pixels is None else np.array(self.class_pixels)
        )
        return Targets.from_labels(
            model.geometry, model.subcells, labels, counts / max(counts.sum(), 1)
        )


def _backpropagate_context(
    tape: tf.GradientTape, teacher_loss: tf.Tensor, steps: RolloutGradient
) -> Tensors:
    """Continues the steps' gradients from the context back to every trainable variable."""
    model = steps.rollout.model
    check_watched_variables(tape, model.variables.values())
    variables = model.get_trainable_variables(*COMPONENT_NAMES, ADAPTER)
    outputs = [teacher_loss]
    output_gradients = [tf.ones([])]
    for index, tensor in enumerate(tf.nest.flatten(steps.context)):
        if index in steps.gradients:
            outputs.append(tensor)
            output_gradients.append(tf.cast(steps.gradients[index], tensor.dtype))
    context_gradients = tape.gradient(outputs, variables, output_gradients)
    gradients = {}
    for name, variable in variables.items():
        # A variable may be used before the steps, in them, or both.
        total = add_gradients(steps.gradients.get(name), context_gradients[name])
        gradients[name] = tf.zeros(variable.shape) if total is None else total
    return gradients
