"""Advantage actor-critic: the returns, and the losses that train a policy on them."""

import gin
import tensorflow as tf

from rlseg.parts import Decision


def discounted_returns(rewards: tf.Tensor, last_value: tf.Tensor, discount: float) -> tf.Tensor:
    """Returns R[t] = rewards[t] + discount * R[t + 1], time first, where R[T] is `last_value`."""
    returns = [last_value]
    for reward in reversed(tf.unstack(rewards)):
        returns.append(reward + discount * returns[-1])
    return tf.stop_gradient(tf.stack(returns[:0:-1]))


@gin.configurable(denylist=["decision", "actions", "returns", "valid_mask"])
def actor_critic(
    decision: Decision, actions: tf.Tensor, returns: tf.Tensor, valid_mask: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Returns the paper's three losses by name: -log pi(a) (R - V), (R - V)^2 and sum(pi log pi).

    Args:
        decision: The policy's output for one step.
        actions: int32 [batch, rows, columns].
        returns: [batch, rows, columns].
        valid_mask: [batch, rows, columns]: each cell's weight in the sums, which is 0.0 for padding.
    """
    log_pi = tf.nn.log_softmax(decision.logits)
    action_log_pi = tf.reduce_sum(log_pi * tf.one_hot(actions, log_pi.shape[-1]), -1)
    advantage = returns - decision.value
    terms = {
        "policy": -action_log_pi * tf.stop_gradient(advantage),
        "value": tf.square(advantage),
        "negative_entropy": tf.reduce_sum(tf.exp(log_pi) * log_pi, -1),
    }
    return {name: tf.reduce_sum(term * valid_mask) for name, term in terms.items()}
