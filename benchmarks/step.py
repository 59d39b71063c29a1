"""Compares the paper-size training step with the literal implementation, in separate processes.

PSPNet-50 frozen, 150 classes, dropout and sampled actions, plain SGD. Inputs are random.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.literal import LiteralModel
from benchmarks.measure import measure_first_and_median, measure_subprocess
from benchmarks.reference_weights import build_reference_model, generate_reference_weights
from rlseg.data.pipeline import Batch
from rlseg.methods.ciss.reward import ContextReward
from rlseg.nn.precision import resolve_compute_config
from rlseg.rl.objective import Objective
from rlseg.training.train_step import TrainStep

UpdateFunction = Callable[[Batch], Any]


def build_literal_step(step_count: int, xla: bool) -> UpdateFunction:
    model = LiteralModel(generate_reference_weights(), dropout=0.1)

    @tf.function(autograph=False, jit_compile=xla)
    def update(batch: Batch) -> tf.Tensor:
        outputs, gradients = model.compute_gradients(batch.images, batch.labels, step_count)
        for name, gradient in gradients.items():
            model.trainable[name].assign_sub(1e-11 * gradient)
        return outputs["losses"]["total"]

    return update


def build_rlseg_step(step_count: int, xla: bool, precision: str) -> UpdateFunction:
    model = build_reference_model(precision, xla or None, warm_start=False)
    step = TrainStep(
        model, Objective(step_count, reward=ContextReward()), tf.distribute.get_strategy()
    )
    return compile_update(step) if xla else lambda batch: step([batch], 4e-5, 0, 1.0).loss


def compile_update(step: TrainStep) -> UpdateFunction:
    @tf.function(autograph=False, jit_compile=True)
    def update(batch: Batch) -> object:
        one = tf.ones([])
        counts = step.objective.count_targets(step.model, batch.labels)
        batch_result = step.compute_gradients(batch, counts, one)
        return step.apply_gradients(batch_result, 4e-5 * one, one, one)

    return update


def make_random_batch(batch_size: int, crop_size: int, class_count: int) -> Batch:
    rng = np.random.default_rng(0)
    shape = (batch_size, crop_size, crop_size)
    return Batch(
        tf.constant(rng.integers(0, 256, (*shape, 3), np.uint8)),
        tf.constant(rng.integers(0, class_count, shape, np.int32)),
        keys=tf.range(batch_size, dtype=tf.int64),
        views=tf.range(batch_size, dtype=tf.int64),
    )


def write_program(path: Path, function: Any, example: Batch) -> None:
    """Writes the StableHLO of a `tf.function` with `jit_compile=True`, traced for `example`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    program = function.experimental_get_compiler_ir(example)(stage="stablehlo")
    # TensorFlow emits copy ops, which StableHLO lacks. A same-type conversion is equivalent.
    path.write_text(program.replace("mhlo.copy", "stablehlo.convert"), encoding="utf-8")


def run_version(version: str, step_count: int, options: argparse.Namespace) -> None:
    batch = make_random_batch(options.batch, options.crop, 150)
    xla = bool(options.stablehlo)
    if version == "literal":
        update = build_literal_step(step_count, xla)
    else:
        update = build_rlseg_step(step_count, xla, precision=version)
    if options.stablehlo:
        write_program(options.stablehlo / f"{version}.mlir", update, batch)
    else:
        print(json.dumps(measure_first_and_median(lambda: float(update(batch)), options.repeats)))


def measure_convolution_gflops() -> float:
    """Returns the GFLOP/s of a plain 3x3 convolution of the heads' size."""
    x = tf.ones([2, 60, 60, 512])
    kernel = tf.ones([3, 3, 512, 512])
    seconds = measure_first_and_median(lambda: tf.nn.conv2d(x, kernel, 1, "SAME").numpy(), 9)[1]
    return 2 * 7200 * 9 * 512**2 / seconds / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument(
        "--crop", type=int, default=473, help="48k - 7, so that 6 divides the grid size"
    )
    parser.add_argument("--steps", type=int, default=8, help="T, the rollout step count")
    parser.add_argument(
        "--also", type=int, nargs="*", default=[], help="more values of T, for rlseg only"
    )
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument(
        "--stablehlo", type=Path, help="write StableHLO to this directory instead of timing"
    )
    parser.add_argument("--only", help="one version, in this process: literal, or a precision")
    options = parser.parse_args()
    if options.only:
        run_version(options.only, options.steps, options)
        return
    if options.stablehlo:
        for version in ("literal", "float32", "bfloat16"):
            measure_subprocess("benchmarks.step", *sys.argv[1:], "--only", version)
        measure_subprocess("benchmarks.recipe_programs", options.stablehlo)
        return
    precision = resolve_compute_config().dtype.name
    print(
        f"The default precision is {precision}. Convolution: {measure_convolution_gflops():.0f} GFLOP/s."
    )
    runs = [
        (version, options.steps) for version in dict.fromkeys(("literal", "float32", precision))
    ]
    for version, step_count in [*runs, *((precision, step_count) for step_count in options.also)]:
        measurement = measure_subprocess(
            "benchmarks.step", *sys.argv[1:], "--only", version, "--steps", step_count
        )
        first_seconds, median_seconds = json.loads(measurement.lines[-1])
        result = f"{median_seconds:6.1f} s per step (first {first_seconds:.1f} s)"
        print(f"{version:9}T = {step_count:<3}{result}, {measurement.gigabytes:.2f} GB", flush=True)


if __name__ == "__main__":
    main()
