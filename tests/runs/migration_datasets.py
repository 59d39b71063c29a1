"""Data sets that earlier run formats read or split differently from the current one.

The files are uncompressed, so that their digests do not depend on a library's version.
"""

import json
import shutil

import numpy as np

from tests.data.directories import HEIGHT, WIDTH, write_scenes


def _write_bitmaps(root, numbers, split="", values=(0, 1)):
    write_scenes(root, numbers, f"images/{split}/{{n}}.bmp", f"masks/{split}/{{n}}.bmp", values)


def write_directory_per_part(root):
    for part in range(4):
        _write_bitmaps(root, range(5 * part, 5 * part + 5), f"part_{part}")


def write_image_in_both_splits(root):
    _write_bitmaps(root, range(6), "train")
    _write_bitmaps(root, range(6, 9), "val")
    for directory in ("images", "masks"):
        shutil.copy(root / directory / "train/0.bmp", root / directory / "val/copy.bmp")


def write_masks_beside_coco(root):
    _write_bitmaps(root, range(12))
    outline = [2, 2, 20, 2, 20, 20, 2, 20]
    document = {
        "categories": [{"id": 1, "name": "square"}],
        "images": [
            {"id": n, "file_name": f"images/{n}.bmp", "width": WIDTH, "height": HEIGHT}
            for n in range(12)
        ],
        "annotations": [
            {"image_id": n, "category_id": 1, "segmentation": [outline]} for n in range(12)
        ],
    }
    (root / "annotations.json").write_text(json.dumps(document), encoding="utf-8")


def write_low_bit_masks(root):
    """Formats 1 and 2 stretch these masks' values 0 and 1 to 0 and 85."""
    for image, labels in write_scenes(root, range(12), "images/{n}.bmp", "masks/{n}.pgm").items():
        header = f"P5 {WIDTH} {HEIGHT} 3\n".encode()
        (root / f"masks/{image.stem}.pgm").write_bytes(header + labels.astype(np.uint8).tobytes())


WRITERS = {
    "directory_per_part": write_directory_per_part,
    "image_in_both_splits": write_image_in_both_splits,
    "masks_beside_coco": write_masks_beside_coco,
    "low_bit_masks": write_low_bit_masks,
}
