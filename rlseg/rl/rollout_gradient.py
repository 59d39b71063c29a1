"""Differentiates a rollout in memory that barely grows with its length.

Steps share gradient only through their `RolloutContext`. So each step is differentiated on its own
as far as the context, and the sum goes through the rest of the network once. The policy's losses
need the returns, so a second loop evaluates the policy again, with the same random draws.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import tensorflow as tf

from rlseg.nn.rng import StatelessRng
from rlseg.parts import Decision
from rlseg.rl.actor_critic import discounted_returns
from rlseg.rl.backprop import Gradients, Nest, accumulate_step_gradients, add_gradients
from rlseg.rl.episode import Episode
from rlseg.rl.rollout import Rollout, RolloutContext, RolloutState
from rlseg.rl.user_scalars import UserScalars, capture_scalars
from rlseg.targets import Targets

if TYPE_CHECKING:
    from rlseg.rl.objective import LossCounts, Objective

_StepFunction = Callable[[tf.Tensor, RolloutContext, Nest], tuple[tf.Tensor, Nest]]


class _Trajectory(NamedTuple):
    """What the steps leave for the policy's losses, time first."""

    logits: tf.Tensor
    actions: tf.Tensor
    cell_weights: tf.Tensor
    refiner_rewards: tf.Tensor  # zeros, unless the refinement computes its own


class RolloutGradient:
    """Collects one batch's losses, and their gradients for the context and the heads' variables.

    Attributes:
        losses: Each unweighted loss, divided by its count in the global batch.
        gradients: By variable name, and by index into the flattened context.
        packed_scalars: What user code logged inside the loops.
    """

    def __init__(
        self,
        objective: "Objective",
        rollout: Rollout,
        context: RolloutContext,
        targets: Targets,
        rng: StatelessRng,
        counts: "LossCounts",
        loss_scale: tf.Tensor | float,
    ) -> None:
        self.objective = objective
        self.rollout = rollout
        self.context = context
        self.targets = targets
        self.rng = rng
        self.loss_scale = loss_scale
        self.step_count = objective.steps
        self.pixel_count = tf.cast(tf.maximum(counts.pixels, 1), tf.float32)
        self.cell_count = tf.cast(tf.maximum(counts.cells, 1), tf.float32)
        self.user_scalars = UserScalars()
        self.packed_scalars = self.user_scalars.pack([])
        self._has_refiner_rewards = False
        with tf.GradientTape() as tape:
            tape.watch(context.logits)
            self.losses = {"classification": self._compute_pixel_loss(context.logits, targets)}
            scaled_loss = self.losses["classification"] * loss_scale
        # The logits come first in the flattened context.
        self.gradients: Gradients = {0: tape.gradient(scaled_loss, context.logits)}

    def run_episode(self) -> Episode:
        """Runs the rollout, and adds its losses and gradients to the attributes."""
        logits = self.context.logits[None]
        if not self.step_count:
            empty = tf.zeros([0, *self.targets.inside.shape])
            return Episode(logits, tf.argmax(logits, -1, tf.int32), empty, empty, empty, empty)
        trajectory = self._differentiate_refiner()
        logits = tf.concat([logits, trajectory.logits], 0)
        actions = trajectory.actions
        predicted = tf.argmax(logits, -1, tf.int32)
        unrefined_masks = tf.math.cumprod(tf.concat([tf.ones_like(actions[:1]), actions], 0))
        states = RolloutState(logits, unrefined_masks)
        last_decision = self._reevaluate_policy(self.context, states, self.step_count)
        discount = self.objective.discount
        # Without a discount, nothing depends on the last decision and it is never computed.
        last_value = last_decision.value if discount else tf.zeros(last_decision.value.shape)
        if self._has_refiner_rewards:
            rewards = trajectory.refiner_rewards
        else:
            rewards = self.objective.reward(predicted, actions, self.targets)
        returns = discounted_returns(rewards, last_value, discount)
        if self.rollout.model.get_trainable_variables("policy"):
            values = self._differentiate_policy(states, trajectory, returns, last_decision)
        else:
            values = tf.zeros_like(returns)
        # Under exploration the critic trains on some cells only, so its metrics cover only those.
        values = tf.concat([values * tf.sign(trajectory.cell_weights), last_value[None]], 0)
        return Episode(logits, predicted, actions, values, rewards, returns)

    def _differentiate_refiner(self) -> _Trajectory:
        """Samples the trajectory, and differentiates each step's classification loss."""

        def run_step(t: tf.Tensor, context: RolloutContext, carry: Nest) -> tuple[tf.Tensor, Nest]:
            total_loss, state, history = carry
            rng = self.rng.with_step(t)
            decision = self.rollout.evaluate_policy(context, state, rng)
            actions = decision.actions
            cell_weights = self.targets.inside
            if exploration := self.objective.exploration:
                actions, cell_weights = exploration(
                    decision, state.unrefined_mask, self.targets, rng
                )
            state, _, refinement = self.rollout.apply_actions(context, state, actions, rng)
            loss, rewards = refinement.compute_loss(
                self.targets, self._compute_pixel_loss, self.objective.reward
            )
            self._has_refiner_rewards = rewards is not None
            if rewards is None:
                rewards = tf.zeros_like(cell_weights)
            step = _Trajectory(state.logits, actions, cell_weights, rewards)
            history = [array.write(t, x) for array, x in zip(history, step, strict=True)]
            return loss * self.loss_scale, (total_loss + loss, state, history)

        state = self.rollout.get_initial_state(self.context)
        templates = _Trajectory(*state, self.targets.inside, self.targets.inside)
        carry = self.losses["classification"], state, list(map(self._create_array, templates))
        self.losses["classification"], _, history = self._run_loop(
            "classification", run_step, carry
        )
        return _Trajectory(*(array.stack() for array in history))

    def _differentiate_policy(
        self,
        states: RolloutState,
        trajectory: _Trajectory,
        returns: tf.Tensor,
        example_decision: Decision,
    ) -> tf.Tensor:
        """Differentiates the policy's losses, and returns its values [T, batch, rows, columns]."""

        def sum_losses(decision: Decision, t: tf.Tensor | int) -> dict[str, tf.Tensor]:
            return self.objective.policy_losses(
                decision, trajectory.actions[t], returns[t], trajectory.cell_weights[t]
            )

        def run_step(t: tf.Tensor, context: RolloutContext, carry: Nest) -> tuple[tf.Tensor, Nest]:
            totals, values = carry
            decision = self._reevaluate_policy(context, states, t)
            terms = {
                name: total / (self.cell_count * self.step_count)
                for name, total in sum_losses(decision, t).items()
            }
            totals = {name: totals[name] + term for name, term in terms.items()}
            loss = self.objective.combine_losses(terms) * self.loss_scale
            return loss, (totals, values.write(t, decision.value))

        # Only the keys of this call's result are used, so TensorFlow prunes it.
        with capture_scalars():
            totals = dict.fromkeys(sum_losses(example_decision, 0), 0.0)
        carry = totals, self._create_array(self.targets.inside)
        totals, values = self._run_loop("policy", run_step, carry)
        self.losses |= totals
        return values.stack()

    def _reevaluate_policy(
        self, context: RolloutContext, states: RolloutState, t: tf.Tensor | int
    ) -> Decision:
        state = RolloutState(states.logits[t], states.unrefined_mask[t])
        with capture_scalars():  # the first evaluation has logged them
            return self.rollout.evaluate_policy(context, state, self.rng.with_step(t))

    def _run_loop(self, component: str, run_step: _StepFunction, carry: Nest) -> Nest:
        """Adds the gradients of `run_step` over all steps, and returns the last carry."""

        def run_logged_step(
            t: tf.Tensor, context: RolloutContext, state: Nest
        ) -> tuple[tf.Tensor, Nest]:
            carry, packed_scalars = state
            with capture_scalars() as records:
                loss, carry = run_step(t, context, carry)
            return loss, (carry, packed_scalars + self.user_scalars.pack(records))

        model = self.rollout.model
        gradients, (carry, self.packed_scalars) = accumulate_step_gradients(
            self.step_count,
            run_logged_step,
            self.context,
            model.get_trainable_variables(component),
            (carry, self.packed_scalars),
            model.variables.values(),
        )
        for key, gradient in gradients.items():
            self.gradients[key] = add_gradients(self.gradients.get(key), gradient)
        return carry

    def _compute_pixel_loss(self, logits: tf.Tensor, targets: Targets) -> tf.Tensor:
        total = self.objective.pixel_loss(logits, targets, self.rollout.model.geometry.aligned)
        return total / (self.pixel_count * (self.step_count + 1))

    def _create_array(self, template: tf.Tensor) -> tf.TensorArray:
        return tf.TensorArray(template.dtype, self.step_count, element_shape=template.shape)
