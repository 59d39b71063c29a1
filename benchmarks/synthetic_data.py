"""Generates data sets of any size for timing: colour patches with photograph-like noise."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image


def generate_dataset(
    root: Path,
    class_count: int,
    sizes: Sequence[tuple[int, int]],
    train_count: int,
    val_count: int,
    seed: int = 0,
) -> Path:
    """Writes a data set to `root` and returns `root`. Images cycle through `sizes` (width, height)."""
    rng = np.random.default_rng(seed)
    colours = rng.integers(40, 216, (class_count, 3), np.int16)
    for split, count in (("train", train_count), ("val", val_count)):
        for subdirectory in ("images", "masks"):
            (root / subdirectory / split).mkdir(parents=True)
        for index in range(count):
            size = sizes[index % len(sizes)]
            patches = rng.integers(0, class_count, (12, 12), np.uint8)
            mask = Image.fromarray(patches).resize(size, Image.Resampling.NEAREST)
            noise = rng.integers(-12, 12, (size[1], size[0], 1), np.int16)
            image = Image.fromarray((colours[np.asarray(mask)] + noise).astype(np.uint8))
            image.save(root / "images" / split / f"{index}.jpg")
            mask.save(root / "masks" / split / f"{index}.png")
    names = "".join(f"class {index}\n" for index in range(class_count))
    (root / "classes.txt").write_text(names, encoding="utf-8")
    return root
