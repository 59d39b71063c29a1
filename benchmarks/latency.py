"""Compares the latency of trained runs, from an image array to its labels.

Gin bindings may follow a run, after commas:

    python -m benchmarks.latency --images DIR runs/student runs/teacher runs/teacher,LOOK_SHARE=1
"""

import argparse
import contextlib
import statistics
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import rlseg
from benchmarks.measure import measure_seconds, start_peer_timer
from rlseg.data.image_io.images import list_images

if TYPE_CHECKING:
    from rlseg.segmenter import Segmenter

IMAGE_COUNT = 20


def measure_prediction_seconds(segmenter: "Segmenter", image: np.ndarray) -> float:
    return measure_seconds(lambda: segmenter.predict(image).labels)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("runs", nargs="+")
    parser.add_argument(
        "--torch", help="a Python interpreter with PyTorch, to time DINOv2 there too"
    )
    options = parser.parse_args()
    segmenters = {}
    for run_spec in options.runs:
        run_dir, *bindings = run_spec.split(",")
        segmenters[run_spec] = rlseg.load(run_dir, gin_params=bindings)
    times = defaultdict(list)
    with (
        start_peer_timer(options.torch) if options.torch else contextlib.nullcontext() as time_peer
    ):
        # Interleaved, so that drift in the machine's speed affects all runs equally.
        for path in list_images(options.images)[:IMAGE_COUNT]:
            for run_spec, segmenter in segmenters.items():
                image = segmenter.reader.read_image(path)
                times[run_spec].append(measure_prediction_seconds(segmenter, image))
            if time_peer:
                times["PyTorch"].append(
                    time_peer(
                        operation="prediction",
                        precision=segmenter.model.compute_config.dtype.name,
                        height=image.shape[0],
                        width=image.shape[1],
                        class_count=len(segmenter.classes),
                    )
                )
    for run_spec, seconds in times.items():
        print(f"{1000 * statistics.median(seconds):7.1f} ms  {run_spec}")


if __name__ == "__main__":
    main()
