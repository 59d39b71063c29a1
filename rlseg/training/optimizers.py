"""One optimizer for each component of the model."""

from collections.abc import Callable, Mapping

import gin
import tensorflow as tf

from rlseg.model import ADAPTER, Model
from rlseg.training.update_rules import SGD, UpdateContext, UpdateRule
from rlseg.utils.errors import check_argument, check_number


@gin.configurable(denylist=["variables", "layer_rates"])
class Optimizer:
    """Updates one component. A gin scope selects it, as in `policy/Optimizer.clip_norm = 1`.

    Args:
        variables: The component's trainable variables, by name.
        layer_rates: Additional learning-rate multipliers, by variable name prefix.
        rule: The update rule: `@SGD`, `@AdamW` or `@Muon`.
        lr_ratio: The multiplier of the schedule's learning rate. 0 freezes the component.
        clip_norm: The maximum global norm of the component's gradients. None disables clipping.
    """

    def __init__(
        self,
        variables: dict[str, tf.Variable],
        layer_rates: Mapping[str, float] = {},
        *,
        rule: Callable[[], UpdateRule] = SGD,
        lr_ratio: float = 1.0,
        clip_norm: float | None = None,
    ) -> None:
        check_number("A learning-rate ratio", lr_ratio)
        self.variables = variables
        self.rule = rule()
        self.layer_rates = layer_rates
        self.lr_ratio = lr_ratio
        self.clip_norm = clip_norm
        self.state = {
            f"optimizer/{name}/{slot}": tf.Variable(tf.zeros(variable.shape), trainable=False)
            for name, variable in variables.items()
            for slot in self.rule.slots
        }

    def apply(
        self, gradients: dict[str, tf.Tensor], norm: tf.Tensor, update: UpdateContext
    ) -> None:
        """Updates the variables if `update.is_applied`. `norm` is their gradients' global norm."""
        learning_rate = tf.where(update.is_applied, update.learning_rate * self.lr_ratio, 0.0)
        clip_scale = self.clip_norm / tf.maximum(norm, self.clip_norm) if self.clip_norm else 1.0
        clip_scale = tf.where(update.is_applied, clip_scale, 0.0)
        for name, variable in self.variables.items():
            slots = [self.state[f"optimizer/{name}/{slot}"] for slot in self.rule.slots]
            factor = next(
                (ratio for prefix, ratio in self.layer_rates.items() if name.startswith(prefix)), 1
            )
            gradient = tf.math.multiply_no_nan(gradients[name], clip_scale)
            self.rule(
                variable, slots, gradient, update._replace(learning_rate=learning_rate * factor)
            )


def build_optimizers(model: Model) -> dict[str, Optimizer]:
    """Returns the optimizers by component, and freezes those whose `lr_ratio` is 0."""
    groups = {
        component: model.get_trainable_variables(component)
        for component in ("base", "classification", "policy", ADAPTER)
    }
    # A backbone's new weights train with the base head, unless it trains end to end.
    layer_rates = model.backbone.layer_rates
    for name, variable in model.get_trainable_variables("backbone").items():
        is_fine_tuned = not model.frozen and (
            not layer_rates or name.startswith(tuple(layer_rates))
        )
        groups.setdefault("backbone" if is_fine_tuned else "base", {})[name] = variable
    optimizers = {}
    for name, variables in groups.items():
        if variables:
            with gin.config_scope(name):
                optimizer = Optimizer(variables, layer_rates)
            if optimizer.lr_ratio:
                optimizers[name] = optimizer
            else:
                model.freeze(variables)
    check_argument(
        optimizers,
        "Every component is frozen. Set a learning-rate ratio, or ROLLOUT_STEPS, above 0.",
    )
    return optimizers
