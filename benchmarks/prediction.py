"""Compares PSPNet-50's latency from image to labels, with and without a rollout, with PyTorch."""

import argparse
import functools

import numpy as np

from benchmarks.measure import measure_first_and_median, run_torch_baseline
from benchmarks.reference_weights import build_reference_model
from rlseg.inference.predictor import InferenceConfig, Predictor
from rlseg.nn.precision import resolve_compute_config


def predict_labels(predictor: Predictor, image: np.ndarray) -> np.ndarray:
    return predictor(image).labels


def time_sizes(precision: str, torch_python: str | None) -> None:
    model = build_reference_model(precision, warm_start=True)
    predictors = {f"T = {steps}": Predictor(model, InferenceConfig(steps)) for steps in (0, 2)}
    for height, width in ((256, 256), (473, 473), (512, 683)):
        image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        times = {
            name: measure_first_and_median(functools.partial(predict_labels, predictor, image), 5)[
                1
            ]
            for name, predictor in predictors.items()
        }
        if torch_python:
            times["PyTorch"] = run_torch_baseline(
                torch_python, "benchmarks.torch_pspnet", precision, height, width
            )
        results = ", ".join(f"{name}: {1000 * seconds:.0f} ms" for name, seconds in times.items())
        print(f"{precision:9}{width}x{height}  {results}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", help="a Python interpreter with PyTorch")
    options = parser.parse_args()
    for precision in dict.fromkeys(("float32", resolve_compute_config().dtype.name)):
        time_sizes(precision, options.torch)
