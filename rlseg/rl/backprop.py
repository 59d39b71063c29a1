"""Differentiates a sum over steps, one step at a time."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import tensorflow as tf

Nest = Any  # tensors, in any nesting of tuples and dictionaries
Tensors = dict[str, tf.Tensor]
Gradients = dict[str | int, tf.Tensor]


def accumulate_step_gradients(
    step_count: int,
    run_step: Callable[[tf.Tensor, Nest, Nest], tuple[tf.Tensor, Nest]],
    shared: Nest,
    variables: Mapping[str, tf.Variable],
    carry: Nest,
    model_variables: Collection[tf.Variable],
) -> tuple[Gradients, Nest]:
    """Runs `loss, carry = run_step(t, shared, carry)` for each t, keeping no step's activations.

    The loop is not unrolled, so the graph does not grow with `step_count`.

    Args:
        step_count: The number of iterations.
        run_step: Computes one step's scalar loss and the next carry.
        shared: The tensors that every step reads.
        variables: The variables to differentiate by.
        carry: The first step's carry. No gradient flows through it.
        model_variables: All the variables that `run_step` is allowed to use.

    Returns:
        The summed loss's float32 gradients, and the last carry. The keys are the names of
        `variables` and indices into the flattened `shared`, where the loss depends on them.
    """
    leaves = tf.nest.flatten(shared)
    float_leaves = {index: leaf for index, leaf in enumerate(leaves) if leaf.dtype.is_floating}
    keys: list[str | int] = [*float_leaves, *variables]
    connected_keys: set[str | int] = set()

    def run_iteration(t: tf.Tensor, totals: Nest, carry: Nest) -> tuple[tf.Tensor, Nest, Nest]:
        watched = {index: tf.identity(leaf) for index, leaf in float_leaves.items()}
        inputs = [watched.get(index, leaf) for index, leaf in enumerate(leaves)]
        with tf.GradientTape() as tape:
            tape.watch(watched)
            loss, carry = run_step(t, tf.nest.pack_sequence_as(shared, inputs), carry)
        check_watched_variables(tape, model_variables)
        gradients = tape.gradient(loss, [*watched.values(), *variables.values()])
        connected_keys.update(k for k, g in zip(keys, gradients, strict=True) if g is not None)
        return t + 1, list(map(add_gradients, totals, gradients)), carry

    # The totals without a gradient are never read, so TensorFlow prunes them from the loop.
    totals = [tf.zeros(x.shape) for x in (*float_leaves.values(), *variables.values())]
    _, totals, carry = tf.while_loop(
        lambda t, *_: t < step_count, run_iteration, (0, totals, carry), parallel_iterations=1
    )
    gradients = {k: total for k, total in zip(keys, totals, strict=True) if k in connected_keys}
    return gradients, carry


def add_gradients(total: tf.Tensor | None, gradient: tf.Tensor | None) -> tf.Tensor | None:
    """Sums two gradients in float32. `None` stands for an unconnected gradient."""
    if gradient is None:
        return total
    dense = tf.cast(tf.convert_to_tensor(gradient), tf.float32)
    return dense if total is None else total + dense


def check_watched_variables(
    tape: tf.GradientTape, model_variables: Collection[tf.Variable]
) -> None:
    """Raises TypeError for a trainable variable outside the model, since nothing would train it."""
    known_ids = {
        id(replica)
        for variable in model_variables
        for replica in (variable, *getattr(variable, "values", ()))
    }
    names = [
        variable.name for variable in tape.watched_variables() if id(variable) not in known_ids
    ]
    if names:
        raise TypeError(
            f"{', '.join(names)} would be neither trained nor saved. Create a component's "
            "variables with scope.normal or scope.constant, in its constructor."
        )
