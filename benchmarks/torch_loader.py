"""Prints the crops per second of a DataLoader that scales, crops, mirrors and jitters with Pillow."""

import os
import random
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance, ImageOps
from torch.utils.data import DataLoader, Dataset

CROP_SIZE = 473
BATCH_SIZE = 2
BATCH_COUNT = 500


class CropDataset(Dataset):
    def __init__(self, image_directory: Path, mask_directory: Path) -> None:
        self.pairs = [
            (path, mask_directory / f"{path.stem}.png")
            for path in sorted(image_directory.iterdir())
        ]

    def __len__(self) -> int:
        return BATCH_SIZE * (BATCH_COUNT + 1)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        image_path, mask_path = self.pairs[index % len(self.pairs)]
        image: Image.Image = Image.open(image_path)
        mask: Image.Image = Image.open(mask_path)
        scale = random.uniform(0.5, 2) * 512 / min(image.size)
        size = round(image.width * scale), round(image.height * scale)
        left, top = (random.randint(0, max(length - CROP_SIZE, 0)) for length in size)
        box = left, top, left + CROP_SIZE, top + CROP_SIZE
        image = image.convert("RGB").resize(size, Image.Resampling.BILINEAR).crop(box)
        mask = mask.resize(size, Image.Resampling.NEAREST).crop(box)
        if random.random() < 0.5:
            image = ImageOps.mirror(image)
            mask = ImageOps.mirror(mask)
        for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast):
            image = enhancer(image).enhance(random.uniform(0.9, 1.1))
        return np.array(image), np.array(mask, np.int16) - 1


if __name__ == "__main__":
    batches = iter(
        DataLoader(
            CropDataset(*map(Path, sys.argv[1:])), BATCH_SIZE, num_workers=os.cpu_count() or 1
        )
    )
    next(batches)
    start_time = time.perf_counter()
    print(sum(len(images) for images, _ in batches) / (time.perf_counter() - start_time))
