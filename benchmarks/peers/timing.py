"""A PyTorch timing server: reads one JSON request per line of stdin, and prints the seconds.

The process keeps running, so that its caller can interleave rlseg's and PyTorch's measurements.
"""

import functools
import json
import sys

import numpy as np
import torch

from benchmarks.measure import measure_seconds
from benchmarks.peers import data, networks


@functools.cache
def _get_network(class_count: int, precision: str) -> torch.nn.Module:
    # Casting the weights is faster than autocast.
    return networks.build_network("DINOv2", class_count).eval().to(getattr(torch, precision))


@torch.inference_mode()
def time_operation(
    operation: str, precision: str, height: int, width: int, class_count: int = 2
) -> float:
    """Times the "transformer" alone, or a full "prediction" from an array to its labels."""
    network = _get_network(class_count, precision)
    dtype = getattr(torch, precision)
    image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    if operation == "transformer":
        inputs = data.to_image_tensor([image]).to(dtype)
        return measure_seconds(lambda: network.encoder(inputs))
    return measure_seconds(
        lambda: network(data.to_image_tensor([image]).to(dtype)).argmax(1).numpy()
    )


if __name__ == "__main__":
    for line in sys.stdin:
        print(time_operation(**json.loads(line)), flush=True)
