"""Checks that a refactoring changes no weight and no prediction of any recipe.

    python benchmarks/equivalence.py record DIRECTORY [RECIPE ...]     # before the change
    python benchmarks/equivalence.py compare DIRECTORY [RECIPE ...]    # after it, on the same machine

It uses only the public API, so it can run against another checkout that is on PYTHONPATH.
"""

import argparse
import contextlib
import io
import os
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

import rlseg

CHECKPOINTS = Path(rlseg.__file__).parents[1] / "tests" / "fixtures" / "checkpoints"
SHARED_BINDINGS = (
    *("MAX_STEPS=3", "MAX_MINUTES=None", "VALIDATE_EVERY=0", "BATCH_SIZE=2", "CROP_SIZE=48"),
    *("Schedule.warmup_steps=0", "Fit.enlarge_to=1", "DINOv2.layers=(-1,)"),
    *("DataSource.table=None", "DataSource.ignore=[]", "DataSource.void=[255]"),
    *("Layout.images='images/{split}'", "Layout.masks='masks/{split}'"),
    *("Layout.image_suffix=''", "Layout.mask_suffix=''"),
    *(f"{name}.width=16" for name in ("BaseHead", "ClassificationHead", "PolicyHead", "DINOv2")),
    *("ClassificationHead.encoder_width=16", "PolicyHead.encoder_width=16"),
)


class Recipe(NamedTuple):
    gin_files: list[str]
    weights: str | None
    bindings: tuple[str, ...] = ()


RECIPES = {
    "custom": Recipe(["custom.gin"], "dinov2.safetensors"),
    "distill": Recipe(["custom.gin", "distill.gin"], "timm18.safetensors"),
    "large_images": Recipe(["custom.gin"], "dinov2.safetensors", ("LOOK_DETAIL=2.25",)),
    "fixed_rule": Recipe(
        ["camvid.gin", "fast.gin"],
        "dinov2.safetensors",
        ("Model.policy_head=@FixedRule", "FixedRule.score=@class_weighted"),
    ),
    "best": Recipe(["custom.gin", "best.gin"], "dinov2.safetensors"),
    "best_ade20k": Recipe(["best_ade20k.gin"], "dinov2_registers.safetensors"),
    "student": Recipe(["demo.gin", "student.gin"], "timm18.safetensors"),
    "camvid": Recipe(["camvid.gin"], "timm18.safetensors"),
    "demo": Recipe(["demo.gin"], None, ("PRECISION='float32'",)),
    "ade20k": Recipe(["ade20k.gin"], "mmseg18_aligned.pth"),
    "cityscapes": Recipe(["cityscapes.gin"], "mmseg18_aligned.pth"),
    "pascal_context": Recipe(["pascal_context.gin"], "mmseg18_aligned.pth"),
}


def write_dataset(directory: Path) -> None:
    rng = np.random.default_rng(0)
    for index in range(12):
        labels = rng.integers(0, 3, (4, 5), np.uint8).repeat(15, 0).repeat(13 + index % 3, 1)
        image = 150 * np.eye(3, dtype=np.uint8)[labels]
        image += rng.integers(0, 100, image.shape, np.uint8)
        labels[: index % 5] = 255
        for name, array in (("images", image), ("masks", labels)):
            path = directory / name / ("train" if index < 10 else "val") / f"{index}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(path)


def run_recipe(name: str, data_directory: Path, runs_directory: Path) -> dict[str, Any]:
    """Returns the last checkpoint's arrays and one prediction, after a few training steps."""
    recipe = RECIPES[name]
    if name == "distill" and not (runs_directory / "custom").exists():
        run_recipe("custom", data_directory, runs_directory)
    with contextlib.redirect_stdout(io.StringIO()):
        segmenter = rlseg.fit(
            recipe.gin_files,
            gin_params=[*SHARED_BINDINGS, *recipe.bindings],
            data_dir=data_directory,
            weights=recipe.weights and CHECKPOINTS / recipe.weights,
            teacher=runs_directory / "custom" if name == "distill" else None,
            run_dir=runs_directory / name,
        )
    prediction = segmenter.predict(data_directory / "images/val/11.png")
    with np.load(max((runs_directory / name / "checkpoints").glob("*.npz"))) as checkpoint:
        arrays = {key: checkpoint[key] for key in checkpoint if key != "state"}
    return arrays | {"probabilities": prediction.probabilities, "uncertain": prediction.uncertain}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("record", "compare"))
    parser.add_argument("directory", type=Path)
    parser.add_argument("recipes", nargs="*", default=list(RECIPES))
    options = parser.parse_args()
    # Sums that are divided among threads can be rounded differently from run to run.
    os.environ["TF_NUM_INTRAOP_THREADS"] = "1"
    options.directory.mkdir(parents=True, exist_ok=True)
    failure_count = 0
    with tempfile.TemporaryDirectory() as temporary_directory:
        write_dataset(Path(temporary_directory, "data"))
        for name in options.recipes:
            arrays = run_recipe(
                name, Path(temporary_directory, "data"), Path(temporary_directory, "runs")
            )
            path = options.directory / f"{name}.npz"
            if options.action == "record":
                np.savez(path, **arrays)
                print(f"{name}: recorded {len(arrays)} arrays")
                continue
            with np.load(path) as expected:
                keys = sorted({*arrays, *expected})
                changed = [
                    key
                    for key in keys
                    if key not in arrays or not np.array_equal(arrays[key], expected.get(key))
                ]
            if changed:
                failure_count += 1
            print(f"{name}: {len(changed)} of {len(keys)} arrays differ", *changed[:3])
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
