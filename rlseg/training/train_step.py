"""One optimizer step, with gradients summed over replicas and accumulated batches."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from rlseg.data.pipeline import Batch
from rlseg.model import Model
from rlseg.nn.rng import StatelessRng
from rlseg.rl.backprop import Tensors
from rlseg.rl.episode import compute_metrics
from rlseg.rl.objective import BatchResult, LossCounts, Objective
from rlseg.training.optimizers import build_optimizers
from rlseg.training.update_rules import UpdateContext


class StepMetrics(NamedTuple):
    """The results of one step, on the host. Norms and learning rates are keyed by component."""

    applied: bool  # False if anything was not finite
    loss: float
    losses: dict[str, float]
    gradient_norms: dict[str, float]
    learning_rates: dict[str, float]
    metrics: dict[str, float]


class TrainStep:
    """Builds the optimizers and the distributed functions that update `model`.

    Attributes:
        variables: The model's variables and the optimizers' state, by checkpoint key.
        xla: Whether the gradient computation is compiled with XLA.
    """

    def __init__(
        self, model: Model, objective: Objective, strategy: tf.distribute.Strategy
    ) -> None:
        self.model = model
        self.objective = objective
        self.strategy = strategy
        if not objective.steps:
            model.freeze(model.get_trainable_variables("classification", "policy"))
        with strategy.scope():
            self.optimizers = build_optimizers(model)
        self.variables = dict(model.variables)
        for optimizer in self.optimizers.values():
            self.variables |= optimizer.state

        # XLA cannot compile the collectives of synchronized batch norm.
        has_collectives = strategy.num_replicas_in_sync > 1 and model.backbone.uses_batch_statistics
        self.xla = model.compute_config.xla and not has_collectives
        compiled = tf.function(self.compute_gradients, autograph=False, jit_compile=True)
        self._count_targets = self._distribute(self._count_global_targets)
        self._compute_gradients = self._distribute(compiled if self.xla else self.compute_gradients)
        self._accumulate = self._distribute(lambda a, b: tf.nest.map_structure(tf.add, a, b))
        self._apply_gradients = self._distribute(self.apply_gradients)

    def __call__(
        self, batches: Sequence[Batch], learning_rate: float, step: int, loss_scale: float
    ) -> StepMetrics:
        """Applies one update, unless a loss or a gradient is not finite.

        Args:
            batches: The distributed batches that together form the global batch.
            learning_rate: The schedule's rate, before each optimizer's `lr_ratio`.
            step: The number of updates applied so far.
            loss_scale: The float16 loss scale, or 1.
        """
        scale = tf.constant(loss_scale, tf.float32)
        counts = self._count_targets([batch.labels for batch in batches])
        accumulated = self._compute_gradients(batches[0], counts, scale)
        for batch in batches[1:]:
            accumulated = self._accumulate(
                accumulated, self._compute_gradients(batch, counts, scale)
            )
        update_result = self._apply_gradients(
            accumulated, tf.constant(learning_rate, tf.float32), tf.constant(step + 1.0), scale
        )
        local_result = self.strategy.experimental_local_results(update_result)[0]
        # The step's only copy to the host.
        host_values = tf.stack(tf.nest.flatten(local_result)).numpy().tolist()
        applied, losses, norms, sums = tf.nest.pack_sequence_as(local_result, host_values)
        learning_rates = {
            component: learning_rate * optimizer.lr_ratio
            for component, optimizer in self.optimizers.items()
        }
        loss = self.objective.combine_losses(losses)
        return StepMetrics(
            bool(applied), loss, losses, norms, learning_rates, compute_metrics(sums, losses)
        )

    def compute_gradients(
        self, batch: Batch, counts: LossCounts, loss_scale: tf.Tensor
    ) -> BatchResult:
        """Returns one replica's gradients, losses and metric sums for `batch`."""
        inputs = batch.images, batch.labels, StatelessRng(batch.keys), counts, loss_scale
        return self.objective(self.model, *inputs, batch.encoded, batch.teacher_outputs)[0]

    def _distribute(self, function: Callable[..., Any]) -> Callable[..., Any]:
        function = tf.autograph.experimental.do_not_convert(function)
        return tf.function(lambda *args: self.strategy.run(function, args), autograph=False)

    def _count_global_targets(self, labels: list[tf.Tensor]) -> LossCounts:
        return _sum_over_replicas(self.objective.count_targets(self.model, tf.concat(labels, 0)))

    def apply_gradients(
        self,
        batch_result: BatchResult,
        learning_rate: tf.Tensor,
        step_number: tf.Tensor,
        loss_scale: tf.Tensor,
    ) -> tuple[tf.Tensor, Tensors, Tensors, Tensors]:
        """Sums `batch_result` over replicas, and applies its gradients if they are finite.

        Returns:
            1.0 if they were applied or else 0.0, the losses, the gradient norms and the metric sums.
        """
        gradients, losses, sums = _sum_over_replicas(batch_result)
        if self.model.compute_config.dtype == tf.float16:
            gradients = {name: gradient / loss_scale for name, gradient in gradients.items()}
        norms = {
            component: tf.linalg.global_norm([gradients[name] for name in optimizer.variables])
            for component, optimizer in self.optimizers.items()
        }
        is_finite = tf.reduce_all(tf.math.is_finite([*losses.values(), *norms.values()]))
        for component, optimizer in self.optimizers.items():
            optimizer.apply(
                gradients, norms[component], UpdateContext(learning_rate, step_number, is_finite)
            )
        return tf.cast(is_finite, tf.float32), losses, norms, sums


def _sum_over_replicas(values: Any) -> Any:
    replica = tf.distribute.get_replica_context()
    if replica.num_replicas_in_sync == 1:
        return values
    # A function's arguments have no device of their own, and workers need one to reduce on.
    return replica.all_reduce("SUM", tf.nest.map_structure(tf.identity, values))
