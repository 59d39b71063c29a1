"""The rollout, shared by training and inference.

L[0] = base(X); a[t] ~ policy(X, softmax(L[t])); L[t+1] = refiner(X, L[0], L[t], a[t])
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from rlseg.model import Model
from rlseg.nn.feature_stack import FeatureStack
from rlseg.nn.resampling import resize
from rlseg.nn.rng import StatelessRng
from rlseg.nn.shapes import get_shape
from rlseg.parts import Decision, Mode, Refinement, bind_mode


class RolloutContext(NamedTuple):
    """The tensors that all steps share: the base logits, and what the two heads prepared."""

    logits: tf.Tensor  # [batch, rows * subcells, columns * subcells, classes]
    refiner_inputs: Any
    policy_inputs: Any


class RolloutState(NamedTuple):
    """The prediction before or after a step."""

    logits: tf.Tensor
    unrefined_mask: tf.Tensor  # int32 [batch, rows, columns]: 1 where no step has chosen action 0


class Transition(NamedTuple):
    """One step: the state after it, its actions, and the refiner's output."""

    state: RolloutState
    actions: tf.Tensor
    refinement: Refinement


class Rollout:
    """Runs a model's components in one mode."""

    def __init__(self, model: Model, mode: Mode) -> None:
        self.model = model
        self.mode = mode
        self.policy = bind_mode(model.policy, mode)
        self.refiner = bind_mode(model.classification, mode)

    def compute_features(
        self, images: tf.Tensor, encoded: Sequence[tf.Tensor] = ()
    ) -> FeatureStack:
        """Runs the backbone.

        Args:
            images: RGB [batch, height, width, 3], from 0 to 255.
            encoded: The cached result of `Model.encode(images)`, if there is one.
        """
        model = self.model
        cached = [tf.cast(x, model.compute_config.dtype) for x in encoded]
        return model.backbone.stack(cached or model.encode(images, self.mode is Mode.TRAINING))

    def compute_context(
        self,
        images: tf.Tensor,
        rng: StatelessRng | None = None,
        features: FeatureStack | None = None,
    ) -> RolloutContext:
        """Runs the base head and prepares the other two. `features` are computed unless given."""
        model = self.model
        features = features or self.compute_features(images)
        logits = model.base(features, rng)
        if model.subcells > 1:
            rows, columns = (size * model.subcells for size in get_shape(logits)[1:3])
            logits = resize(logits, rows, columns, model.geometry.aligned)
        return RolloutContext(
            logits,
            self.refiner.prepare(features, images),
            # The reinforcement losses train the policy alone, even when the backbone trains.
            self.policy.prepare(tf.nest.map_structure(tf.stop_gradient, features), images),
        )

    def get_initial_state(self, context: RolloutContext) -> RolloutState:
        batch_size, rows, columns, _ = get_shape(context.logits)
        grid_shape = [batch_size, rows // self.model.subcells, columns // self.model.subcells]
        return RolloutState(context.logits, tf.ones(grid_shape, tf.int32))

    def evaluate_policy(
        self, context: RolloutContext, state: RolloutState, rng: StatelessRng | None = None
    ) -> Decision:
        probabilities = tf.stop_gradient(tf.nn.softmax(state.logits))
        return self.policy(context.policy_inputs, probabilities, state.unrefined_mask, rng)

    def apply_actions(
        self,
        context: RolloutContext,
        state: RolloutState,
        actions: tf.Tensor,
        rng: StatelessRng | None = None,
    ) -> Transition:
        """Runs the refiner on `actions`, which are int32 [batch, rows, columns]."""
        output = self.refiner(context.refiner_inputs, context.logits, state.logits, actions, rng)
        refinement = output if isinstance(output, Refinement) else Refinement(output)
        next_state = RolloutState(refinement.logits, state.unrefined_mask * actions)
        return Transition(next_state, actions, refinement)

    def run_steps(self, context: RolloutContext, step_count: int) -> list[Transition]:
        """Follows the policy's own actions, without sampling or dropout."""
        state = self.get_initial_state(context)
        transitions = []
        for _ in range(step_count):
            actions = self.evaluate_policy(context, state).actions
            transitions.append(self.apply_actions(context, state, actions))
            state = transitions[-1].state
        return transitions

    def predict_steps(
        self, images: tf.Tensor, step_count: int, features: FeatureStack | None = None
    ) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
        """Returns the `step_count` + 1 logits of a rollout, and the actions between them."""
        context = self.compute_context(images, features=features)
        transitions = self.run_steps(context, step_count)
        logits = [context.logits, *(transition.state.logits for transition in transitions)]
        return logits, [transition.actions for transition in transitions]
