"""Writes custom.gin's training steps as StableHLO, with a GPU's settings.

Features are not cached, so a step includes the transformer.
"""

import argparse
from pathlib import Path

import tensorflow as tf

from benchmarks.step import compile_update, make_random_batch, write_program
from rlseg.backbones.sources import read_pretrained
from rlseg.configuration import loading
from rlseg.data.augmentation import Augmentation
from rlseg.model import Model
from rlseg.nn.precision import resolve_compute_config
from rlseg.rl.objective import Objective
from rlseg.training.train_step import TrainStep

CLASS_COUNT = 19
BATCH_SIZE = 16


def write_step(path: Path, gin_files: list[str], resolution_scale: int) -> None:
    loading.configure(gin_files, [f"LOOK_DETAIL={resolution_scale}"])
    spec = read_pretrained(loading.get_macro("WEIGHTS")).spec
    model = Model(spec, CLASS_COUNT, resolve_compute_config("bfloat16", xla=True))
    update = compile_update(TrainStep(model, Objective(), tf.distribute.get_strategy()))
    write_program(path, update, make_random_batch(BATCH_SIZE, Augmentation().shape[0], CLASS_COUNT))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    output_directory = parser.parse_args().output_directory
    write_step(output_directory / "large_image_step.mlir", ["custom.gin", "large_images.gin"], 3)
    write_step(output_directory / "recipe_step.mlir", ["custom.gin"], 1)


if __name__ == "__main__":
    main()
