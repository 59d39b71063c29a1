"""Loads a data set into memory, and samples training crops from it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image

IGNORE_LABEL = 255
_MEAN = torch.tensor([123.675, 116.28, 103.53])
_STD = torch.tensor([58.395, 57.12, 57.375])
_SEARCH_STRIDE = 4
Pair = tuple[Image.Image, Image.Image]


def count_classes(root: Path) -> int:
    names_path = root / "classes.txt"
    if not names_path.exists():
        return 11  # CamVid has no such file
    return len(names_path.read_text().splitlines())


def load_split(root: Path, split: str) -> list[Pair]:
    """Opens images/SPLIT and masks/SPLIT, or CamVid's SPLIT and SPLITannot."""
    image_directory = root / "images" / split
    mask_directory = root / "masks" / split
    if not image_directory.exists():
        image_directory = root / split
        mask_directory = root / f"{split}annot"
    return [
        (Image.open(path), Image.open(mask_directory / f"{path.stem}.png"))
        for path in sorted(image_directory.iterdir())
    ]


def rescale_image(
    image: Image.Image, scale: float, resampling: int = Image.Resampling.BILINEAR
) -> Image.Image:
    return image.resize((round(image.width * scale), round(image.height * scale)), resampling)


class CropSampler:
    """Samples square crops at random scales. `balanced_fraction` of them target a random class."""

    def __init__(
        self,
        pairs: list[Pair],
        crop_size: int,
        scale: float,
        balanced_fraction: float,
        upright: bool,
    ) -> None:
        self.crop_size = crop_size
        self.balanced_fraction = balanced_fraction
        self.upright = upright
        self.rng = np.random.default_rng(0)
        self.pairs = [
            (
                rescale_image(image.convert("RGB"), scale),
                rescale_image(mask, scale, Image.Resampling.NEAREST),
            )
            for image, mask in pairs
        ]
        self.subsampled_labels = [
            np.asarray(mask)[::_SEARCH_STRIDE, ::_SEARCH_STRIDE] for _, mask in self.pairs
        ]
        self.indices_by_label: dict[int, list[int]] = {}
        for index, labels in enumerate(self.subsampled_labels):
            for label in set(np.unique(labels).tolist()) - {IGNORE_LABEL}:
                self.indices_by_label.setdefault(label, []).append(index)

    def __call__(self) -> Pair:
        rng = self.rng
        crop_size = self.crop_size
        index = rng.integers(len(self.pairs))
        focus = None
        if rng.random() < self.balanced_fraction:
            label = rng.choice(list(self.indices_by_label))
            index = rng.choice(self.indices_by_label[label])
            positions = np.argwhere(self.subsampled_labels[index] == label)
            focus = rng.choice(positions)[::-1] * _SEARCH_STRIDE
        image, mask = self.pairs[index]
        scale = rng.uniform(0.8, 1.4)
        extent = np.minimum(crop_size / scale, image.size)
        max_corner = image.size - extent
        corner = max_corner * rng.random(2)
        if focus is not None:
            corner = np.clip(focus - extent * rng.uniform(0.1, 0.9, 2), 0, max_corner)
        box = (*corner, *np.minimum(corner + extent, image.size))
        size = tuple((extent * scale).round().astype(int).tolist())
        image_crop = Image.new("RGB", (crop_size, crop_size), (124, 116, 104))
        mask_crop = Image.new("L", (crop_size, crop_size), IGNORE_LABEL)
        gain = rng.uniform(0.8, 1.2)
        resized_image = image.resize(size, Image.Resampling.BILINEAR, box)
        image_crop.paste(resized_image.point(lambda value: value * gain))
        mask_crop.paste(mask.resize(size, Image.Resampling.NEAREST, box))
        # -1 is the identity, and 0 is the horizontal flip.
        transpose_index = rng.integers(-1, 1 if self.upright else len(Image.Transpose))
        if transpose_index < 0:
            return image_crop, mask_crop
        transpose = Image.Transpose(int(transpose_index))
        return image_crop.transpose(transpose), mask_crop.transpose(transpose)


def to_image_tensor(images: Sequence[Image.Image | np.ndarray]) -> torch.Tensor:
    batch = np.stack([np.asarray(image) for image in images])
    return ((torch.from_numpy(batch) - _MEAN) / _STD).permute(0, 3, 1, 2)


def to_label_tensor(masks: Sequence[Image.Image], class_count: int) -> torch.Tensor:
    labels = torch.from_numpy(np.stack([np.asarray(mask) for mask in masks])).long()
    return labels.masked_fill(labels >= class_count, IGNORE_LABEL)
