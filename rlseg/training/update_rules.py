"""Gradient update rules: SGD, AdamW and Muon.

Each replica applies TensorFlow's fused kernels to its own copy. A non-finite update is masked by its
coefficients, because a branch would force a GPU to synchronize with the host.
"""

from dataclasses import dataclass
from typing import NamedTuple

import gin
import tensorflow as tf

_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.775, 2.0315
_NEWTON_SCHULZ_ITERATIONS = 5
_MUON_MIN_DIMENSION = 16  # smaller kernels use AdamW
_ADAM_RMS = 0.2  # of a typical Adam update, at a learning rate of 1


class UpdateContext(NamedTuple):
    """The scalars of one update. Unless `is_applied`, its learning rate and gradients are zero."""

    learning_rate: tf.Tensor
    step_number: tf.Tensor  # counting from 1
    is_applied: tf.Tensor

    def get_decay(self, decay: float) -> tf.Tensor:
        """Returns a moving average's `decay`, or 1 if the update is not applied."""
        return tf.where(self.is_applied, decay, 1.0)


@gin.configurable
@dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent.

    Attributes:
        momentum: The momentum coefficient. 0 disables momentum.
        nesterov: Whether to use Nesterov momentum.
        weight_decay: The L2 coefficient, added to the gradients of kernels only.
    """

    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum",) if self.momentum else ()

    def __call__(
        self,
        variable: tf.Variable,
        slots: list[tf.Variable],
        gradient: tf.Tensor,
        update: UpdateContext,
    ) -> None:
        if self.weight_decay and variable.shape.rank > 1:
            gradient += tf.where(update.is_applied, float(self.weight_decay), 0.0) * variable
        if not slots:
            _subtract_scaled(variable, update.learning_rate, gradient)
            return
        tf.raw_ops.ResourceApplyMomentum(
            var=variable.handle,
            accum=slots[0].handle,
            lr=update.learning_rate,
            grad=gradient,
            momentum=update.get_decay(self.momentum),
            use_nesterov=self.nesterov,
        )


@gin.configurable
@dataclass(frozen=True)
class AdamW:
    """Adam with decoupled weight decay.

    Attributes:
        beta_1: The decay of the first moment.
        beta_2: The decay of the second moment.
        epsilon: Added to the denominator for numerical stability.
        weight_decay: The decoupled decay coefficient, applied to kernels only.
    """

    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01
    slots = ("mean", "square")

    def __call__(
        self,
        variable: tf.Variable,
        slots: list[tf.Variable],
        gradient: tf.Tensor,
        update: UpdateContext,
    ) -> None:
        if self.weight_decay and variable.shape.rank > 1:
            _subtract_scaled(variable, update.learning_rate * self.weight_decay, variable)
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=slots[0].handle,
            v=slots[1].handle,
            beta1_power=self.beta_1**update.step_number,
            beta2_power=self.beta_2**update.step_number,
            lr=update.learning_rate,
            beta1=update.get_decay(self.beta_1),
            beta2=update.get_decay(self.beta_2),
            epsilon=self.epsilon,
            grad=gradient,
        )


@gin.configurable
@dataclass(frozen=True)
class Muon:
    """Updates convolution kernels with orthogonalized momentum (Jordan et al., 2024).

    Rare classes and weak features then learn as fast as common ones. Updates are scaled to Adam's
    RMS. Output layers, narrow kernels and all other variables use `AdamW`.

    Attributes:
        momentum: The Nesterov momentum coefficient.
        weight_decay: The decoupled decay coefficient, applied to kernels only.
    """

    momentum: float = 0.9
    weight_decay: float = 0.01
    slots = AdamW.slots

    def __call__(
        self,
        variable: tf.Variable,
        slots: list[tf.Variable],
        gradient: tf.Tensor,
        update: UpdateContext,
    ) -> None:
        output_channels = variable.shape[-1]
        shape = variable.shape.num_elements() // output_channels, output_channels
        if (
            variable.shape.rank < 4
            or min(shape) < _MUON_MIN_DIMENSION
            or "/output/" in variable.name
        ):
            AdamW(weight_decay=self.weight_decay)(variable, slots, gradient, update)
            return
        mean = slots[0].read_value()
        mean_delta = (1 - update.get_decay(self.momentum)) * (gradient - mean)
        tf.raw_ops.AssignAddVariableOp(resource=slots[0].handle, value=mean_delta)
        lookahead = self.momentum * (mean + mean_delta) + (1 - self.momentum) * gradient
        direction = tf.reshape(orthogonalize(tf.reshape(lookahead, shape)), variable.shape)
        step = _ADAM_RMS * max(shape) ** 0.5 * direction + self.weight_decay * variable
        _subtract_scaled(variable, update.learning_rate, step)


def orthogonalize(matrix: tf.Tensor) -> tf.Tensor:
    """Returns `matrix` with its singular values near 1, using Newton-Schulz iterations."""
    if matrix.shape[0] < matrix.shape[1]:
        return tf.transpose(orthogonalize(tf.transpose(matrix)))
    (a, b, c) = _NEWTON_SCHULZ_COEFFICIENTS
    x = tf.math.l2_normalize(matrix, epsilon=1e-30)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = tf.matmul(x, x, transpose_a=True)
        x @= a * tf.eye(matrix.shape[1]) + b * gram + c * gram @ gram
    return x


def _subtract_scaled(variable: tf.Variable, learning_rate: tf.Tensor, delta: tf.Tensor) -> None:
    tf.raw_ops.ResourceApplyGradientDescent(var=variable.handle, alpha=learning_rate, delta=delta)


UpdateRule = SGD | AdamW | Muon
