"""Compares DINOv2-S alone, without windows, with the transformers library on the same grids."""

import argparse
import contextlib
import functools
import statistics
from collections.abc import Callable

import numpy as np

from benchmarks.measure import measure_seconds, start_peer_timer
from rlseg.utils.tensorflow_setup import start_tensorflow

GRID_SHAPES = (21, 21), (30, 40), (43, 64)
REPEAT_COUNT = 3


def time_grids(precision: str, time_peer: Callable[..., float] | None) -> None:
    import tensorflow as tf

    from rlseg.backbones.dinov2.network import DINOv2
    from rlseg.backbones.sources import read_pretrained
    from rlseg.model import Model
    from rlseg.nn.precision import resolve_compute_config

    pretrained = read_pretrained("facebook/dinov2-small")
    model = Model(pretrained.spec, 2, resolve_compute_config(precision), backbone=DINOv2)
    model.assign(pretrained.arrays)
    encode = tf.function(model.encode, [tf.TensorSpec([1, None, None, 3], tf.uint8)])
    for rows, columns in GRID_SHAPES:
        size = {"height": 14 * rows, "width": 14 * columns}
        image = np.random.default_rng(0).integers(0, 256, (1, *size.values(), 3), np.uint8)
        rlseg_seconds = []
        torch_seconds = []
        for _ in range(1 + REPEAT_COUNT):  # interleaved; the first call is a warm-up
            rlseg_seconds.append(measure_seconds(functools.partial(encode, image)))
            if time_peer:
                torch_seconds.append(
                    time_peer(operation="transformer", precision=precision, **size)
                )
        result = f"rlseg {1000 * statistics.median(rlseg_seconds[1:]):.0f} ms"
        if time_peer:
            result += f", PyTorch {1000 * statistics.median(torch_seconds[1:]):.0f} ms"
        print(f"{precision:9}{rows * columns:5} tokens  {result}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", help="a Python interpreter with PyTorch and transformers")
    torch_python = parser.parse_args().torch
    start_tensorflow()
    from rlseg.nn.precision import resolve_compute_config

    with start_peer_timer(torch_python) if torch_python else contextlib.nullcontext() as time_peer:
        for precision in dict.fromkeys(("float32", resolve_compute_config().dtype.name)):
            time_grids(precision, time_peer)


if __name__ == "__main__":
    main()
