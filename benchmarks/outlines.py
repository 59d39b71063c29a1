"""Measures how the CPU time of writing pre-annotations grows with the holes in one object."""

import tempfile
import time
from pathlib import Path

import numpy as np

from rlseg.outputs.annotations.formats import FORMATS, PreAnnotation
from rlseg.outputs.annotations.outlines import trace_outlines
from rlseg.utils.output_directory import open_output_directory

CLASS_NAMES = ["background", "foam"]
GRID_SHAPES = (25, 40), (100, 100)  # 1,000 and 10,000 holes


def measure_cpu_seconds(format: str, grid_shape: tuple[int, int]) -> float:
    """Traces and stages a mask that has a round hole in each cell of `grid_shape`."""
    cell = np.hypot(*np.mgrid[-8:8, -8:8]) > 4.5
    labels = np.tile(cell.astype(np.uint8), grid_shape)
    with tempfile.TemporaryDirectory() as name, open_output_directory(Path(name)) as output:
        writer = FORMATS[format](output.manifest, output.path, CLASS_NAMES)
        transaction = output.begin_transaction()
        start_time = time.process_time()
        outlines = trace_outlines(labels, CLASS_NAMES, writer.fill_rule)
        annotation = PreAnnotation(Path("foam.png"), labels.shape[1], labels.shape[0], outlines)
        writer.stage_annotation(transaction, annotation)
        writer.stage_index(transaction, [annotation])
        return time.process_time() - start_time


if __name__ == "__main__":
    for format in FORMATS:
        measure_cpu_seconds(format, (8, 8))  # loads the lazily imported modules
        small_seconds, large_seconds = (measure_cpu_seconds(format, shape) for shape in GRID_SHAPES)
        print(
            f"{format}: {small_seconds:.2f} s and {large_seconds:.2f} s, "
            f"ratio {large_seconds / small_seconds:.1f}",
            flush=True,
        )
