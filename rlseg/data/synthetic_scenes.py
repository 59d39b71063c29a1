"""Generates the demo data set of small synthetic landscapes."""

from pathlib import Path

import gin
import numpy as np
from PIL import Image, ImageDraw

from rlseg.utils.files import create_once

# name: (mask colour, mean image colour). Classes of similar colour differ in shape or position.
CLASSES = {
    "sky": ((120, 180, 240), (120, 160, 215)),
    "grass": ((120, 200, 90), (95, 150, 80)),
    "lake": ((20, 70, 190), (110, 150, 210)),
    "tree": ((10, 100, 40), (60, 115, 65)),
    "house": ((210, 60, 50), (200, 150, 90)),
    "sun": ((255, 215, 0), (225, 180, 90)),
}
IMAGE_SIZE = 97


@gin.configurable(denylist=["directory"])
def draw_scenes(directory: Path, train: int = 500, val: int = 40) -> None:
    """Generates the demo data set, unless `directory` exists.

    Args:
        directory: The data directory to create.
        train: The number of training images.
        val: The number of validation images.
    """
    create_once(directory, lambda staging: _write_scenes(staging, {"train": train, "val": val}))


def _write_scenes(directory: Path, counts: dict[str, int]) -> None:
    for split_index, (split, count) in enumerate(counts.items()):
        for subdirectory in ("images", "masks"):
            (directory / subdirectory / split).mkdir(parents=True)
        for index in range(count):
            image, mask = _draw_scene(np.random.default_rng([split_index, index]))
            image.save(directory / "images" / split / f"{index:04}.png", compress_level=1)
            mask.save(directory / "masks" / split / f"{index:04}.png")
    rows = [f"{name},{r},{g},{b}\n" for name, ((r, g, b), _) in CLASSES.items()]
    (directory / "classes.csv").write_text("".join(["name,r,g,b\n", *rows]), encoding="utf-8")


def _draw_scene(rng: np.random.Generator) -> tuple[Image.Image, Image.Image]:
    image = Image.new("RGB", (IMAGE_SIZE, IMAGE_SIZE))
    mask = Image.new("L", (IMAGE_SIZE, IMAGE_SIZE))

    def draw_shape(name: str, shape: str, *points: tuple[float, float]) -> None:
        corners = [(x * IMAGE_SIZE, y * IMAGE_SIZE) for x, y in points]
        colour = tuple(rng.normal(CLASSES[name][1], 14).clip(0, 255).astype(int).tolist())
        for canvas, fill in ((image, colour), (mask, list(CLASSES).index(name))):
            getattr(ImageDraw.Draw(canvas), shape)(corners, fill=fill)

    def get_bounds(
        x: float, y: float, radius_x: float, radius_y: float
    ) -> list[tuple[float, float]]:
        return [(x - radius_x, y - radius_y), (x + radius_x, y + radius_y)]

    uniform = rng.uniform
    draw_shape("sky", "rectangle", (0, 0), (1, 1))
    sun_centre = uniform(0.1, 0.9), uniform(0.1, 0.25)
    sun_radius = uniform(0.08, 0.14)
    draw_shape("sun", "ellipse", *get_bounds(*sun_centre, sun_radius, sun_radius))
    draw_shape("grass", "polygon", (0, uniform(0.35, 0.6)), (1, uniform(0.35, 0.6)), (1, 1), (0, 1))
    lake_bounds = get_bounds(uniform(), uniform(0.8, 0.95), uniform(0.2, 0.4), uniform(0.08, 0.16))
    draw_shape("lake", "ellipse", *lake_bounds)
    for _ in range(rng.integers(2, 5)):
        x = uniform(0.1, 0.9)
        y = uniform(0.55, 0.8)
        size = uniform(0.09, 0.16)
        if rng.random() < 0.5:
            draw_shape("tree", "polygon", (x - size, y), (x + size, y), (x, y - 3 * size))
        else:
            roof = (x + size, y - 1.3 * size), (x, y - 2 * size), (x - size, y - 1.3 * size)
            draw_shape("house", "polygon", (x - size, y), (x + size, y), *roof)
    noisy = np.asarray(image) + rng.normal(0, 18, (IMAGE_SIZE, IMAGE_SIZE, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), mask
