"""Compares the throughput of ade20k.gin's input pipeline with an equivalent PyTorch DataLoader."""

import argparse
import os
import tempfile
from pathlib import Path

import rlseg.configurables  # noqa: F401
from benchmarks.measure import measure_seconds, run_torch_baseline
from benchmarks.synthetic_data import generate_dataset
from rlseg.configuration.loading import configure
from rlseg.data.data_source import DataSource
from rlseg.data.pipeline import build_training_dataset
from rlseg.data.stream import TrainingStream

BATCH_COUNT = 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data_dir", type=Path, help="ADE20K; by default, synthetic images of its size"
    )
    parser.add_argument("--torch", help="a Python interpreter with PyTorch")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        root = options.data_dir or generate_dataset(
            Path(temporary_directory), 150, [(683, 512)], 100, 1
        )
        configure(["ade20k.gin" if options.data_dir else "common.gin"], DATA_DIR=str(root))
        dataset = DataSource().load()
        pairs = dataset.splits["train"]
        stream = TrainingStream(pairs, dataset.reader)
        seconds = measure_seconds(
            lambda: all(build_training_dataset(stream, 0, 1).take(BATCH_COUNT))
        )
        rates = {"rlseg": BATCH_COUNT * stream.batch_size / seconds}
        if options.torch:
            directories = pairs[0].image.parent, pairs[0].mask.parent
            rates["PyTorch"] = run_torch_baseline(
                options.torch, "benchmarks.torch_loader", *directories
            )
    for name, rate in rates.items():
        print(f"{name:8}{rate:6.0f} crops per second, {rate / (os.cpu_count() or 1):.0f} per core")


if __name__ == "__main__":
    main()
