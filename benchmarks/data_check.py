"""Times `check_data` on a large COCO file, many masks and long TIFF stacks.

Usage: python -m benchmarks.data_check DIR [--stacks_only]
"""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from benchmarks.measure import measure_subprocess
from rlseg.data.audit import audit_dataset
from rlseg.data.data_source import DataSource

POLYGONS_PER_IMAGE = 10
VERTEX_COUNT = 24
PAGE_COUNTS = (200, 2000)
STACK_OPTIONS: dict[str, dict[str, Any]] = {
    "one array": {},
    "an array for each page": {},
    "OME": {"ome": True, "metadata": {"axes": "ZYX"}},
    "ImageJ": {"imagej": True, "metadata": {"axes": "ZYX"}},
    "palette": {
        "photometric": "palette",
        "colormap": np.tile(np.arange(256, dtype="u2") * 257, (3, 1)),
    },
}


def generate_image(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    pixels = rng.integers(0, 256, (9, 12, 3), np.uint8)
    return Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)


def write_coco(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    images = []
    annotations = []
    for index in range(count):
        generate_image(rng, (640, 480)).save(root / f"{index}.jpg")
        images.append({"id": index, "file_name": f"{index}.jpg", "width": 640, "height": 480})
        for _ in range(POLYGONS_PER_IMAGE):
            angles = np.sort(rng.uniform(0, 2 * np.pi, VERTEX_COUNT))
            offsets = np.column_stack([np.cos(angles), np.sin(angles)]) * rng.uniform(10, 100)
            outline = (offsets + rng.uniform((100, 100), (540, 380))).round(2).ravel().tolist()
            category = int(rng.integers(20))
            annotations.append(
                {"image_id": index, "category_id": category, "segmentation": [outline]}
            )
    categories = [{"id": index, "name": f"thing {index}"} for index in range(20)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (root / "annotations.json").write_text(json.dumps(document), encoding="utf-8")


def write_masks(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for index in range(count):
        image = generate_image(rng, (160, 120))
        image.save(root / f"{index}_sat.jpg")
        image.getchannel(0).point(lambda value: value // 86).save(root / f"{index}_mask.png")


def write_stacks(root: Path, page_count: int, layout: str) -> None:
    rng = np.random.default_rng(0)
    for split in ("train", "val"):
        images = np.array([generate_image(rng, (32, 32)).getchannel(0) for _ in range(page_count)])
        for subdirectory, stack in {"images": images, "masks": images // 128}.items():
            path = root / subdirectory / split / "stack.tif"
            path.parent.mkdir(parents=True)
            if layout == "an array for each page":
                with tifffile.TiffWriter(path) as writer:
                    for page in stack:
                        writer.write(page)
            else:
                tifffile.imwrite(path, stack, **STACK_OPTIONS[layout])


def time_stacks(page_count: int, layout: str) -> np.ndarray:
    """Returns the CPU seconds to check two stacks, and to read one as training and predict do."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["RLSEG_HOME"] = str(Path(directory, "home"))
        write_stacks(Path(directory, "data"), page_count, layout)
        times = [time.process_time()]
        dataset = DataSource(str(Path(directory, "data"))).load()
        audit_dataset(dataset)
        times.append(time.process_time())
        for pair in dataset.splits["train"]:
            dataset.reader.read_pair(pair)
        times.append(time.process_time())
        for _ in dataset.reader.read_pages(dataset.splits["train"][0].image):
            pass
        return np.diff([*times, time.process_time()])


def print_stack_growth() -> None:
    for layout in STACK_OPTIONS:
        short_seconds = np.median([time_stacks(PAGE_COUNTS[0], layout) for _ in range(5)], 0)
        long_seconds = time_stacks(PAGE_COUNTS[1], layout)
        stages = zip(
            ("check", "training reads", "predict reads"),
            long_seconds,
            long_seconds / short_seconds,
            strict=True,
        )
        results = ", ".join(
            f"{name} {seconds:.1f} s (x{ratio:.1f})" for name, seconds, ratio in stages
        )
        print(f"{layout}, {PAGE_COUNTS[1]} against {PAGE_COUNTS[0]} pages: {results}", flush=True)


def time_check_data(root: Path, home: str) -> str:
    """Runs `check_data`, and returns its formatted CPU time and peak memory."""
    os.environ["RLSEG_HOME"] = home
    flags = "--gin_file", "custom.gin", "--data_dir", root, "--output", Path(home, "report.json")
    before = os.times()
    gigabytes = measure_subprocess("rlseg.check_data", *flags).gigabytes
    after = os.times()
    user_seconds = after.children_user - before.children_user
    system_seconds = after.children_system - before.children_system
    return f"{user_seconds + system_seconds:.1f} s, {gigabytes:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the cache for the generated data")
    parser.add_argument("--stacks_only", action="store_true", help="time only the TIFF stacks")
    options = parser.parse_args()
    print_stack_growth()
    if options.stacks_only:
        return
    for name, write_dataset in {"coco": write_coco, "masks": write_masks}.items():
        for count in (1000, 10_000):
            root = options.directory / f"{name}_{count}"
            if not root.exists():
                root.mkdir(parents=True)
                write_dataset(root, count)
            with tempfile.TemporaryDirectory() as home:
                cold_cache = time_check_data(root, home)
                warm_cache = time_check_data(root, home)
            print(f"{root.name}: first {cold_cache}; next {warm_cache}", flush=True)


if __name__ == "__main__":
    main()
