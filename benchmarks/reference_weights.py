"""Generates the seeded weights that the values in tests/reference were computed with.

As a command, it writes the PSPNet weights to the checkpoint path given as its argument.
"""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.measure import measure_subprocess
from rlseg.backbones.sources import read_pretrained
from rlseg.model import Model
from rlseg.nn.precision import resolve_compute_config
from rlseg.training.restore import restore_pretrained

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "tests" / "reference"
HEAD_PREFIXES = ("base_prediction_", "top_cls/", "top_plc/")


def generate_reference_weights() -> dict[str, np.ndarray]:
    """Returns the weights under the authors' variable names, in creation order."""
    shapes = json.loads((REFERENCE_DIRECTORY / "variables.json").read_text(encoding="utf-8"))
    return {
        name: _generate_weight(name, shape).astype(np.float32) for name, shape in shapes.items()
    }


def select_pspnet_weights(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: array for name, array in weights.items() if not name.startswith(HEAD_PREFIXES)}


def write_checkpoint(prefix: Path, weights: dict[str, np.ndarray]) -> Path:
    """Writes a name-based TensorFlow checkpoint, like pspnet50_ade20k.ckpt."""
    tf.raw_ops.SaveV2(
        prefix=str(prefix),
        tensor_names=list(weights),
        shape_and_slices=[""] * len(weights),
        tensors=list(weights.values()),
    )
    return prefix


def build_reference_model(precision: str, xla: bool | None = None, *, warm_start: bool) -> Model:
    with tempfile.TemporaryDirectory() as directory:
        # In a subprocess, so that generating the weights does not raise this one's peak memory.
        measure_subprocess("benchmarks.reference_weights", Path(directory, "pspnet.ckpt"))
        pretrained = read_pretrained(str(Path(directory, "pspnet.ckpt")))
    model = Model(
        pretrained.spec, 150, resolve_compute_config(precision, xla), warm_start=warm_start
    )
    restore_pretrained(model, pretrained)
    return model


def _generate_weight(name: str, shape: list[int]) -> np.ndarray:
    z = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    if name.endswith("kernel"):
        return z * np.sqrt(2 / np.prod(shape[:3])) / (64 if name.startswith("conv1_1_") else 1)
    if name.endswith("gamma"):
        return 0.75 + 0.1 * z
    return np.exp(0.2 * z) if name.endswith("moving_variance") else 0.1 * z


if __name__ == "__main__":
    write_checkpoint(Path(sys.argv[1]), select_pspnet_weights(generate_reference_weights()))
