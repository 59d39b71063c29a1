"""Writes small data directories in the layouts and formats of users and annotation tools."""

import base64
import io
import json

import numpy as np
import tifffile
from PIL import Image

from rlseg.data.data_source import DataSource
from rlseg.data.sources.path_tokens import SPLIT_ALIASES
from tests.helpers import save_image

HEIGHT, WIDTH = 40, 48


def generate_scene(number, classes=2):
    """Returns a noisy image and its labels, with one block per class, seeded by `number`."""
    rng = np.random.default_rng(number)
    labels = np.zeros((HEIGHT, WIDTH), np.uint8)
    for index in range(1, classes):
        top = rng.integers(2, 24)
        left = (index - 1) * 15 + rng.integers(1, 5)
        labels[top : top + rng.integers(8, 14), left : left + 10] = index
    background = Image.fromarray(rng.integers(0, 100, (5, 6, 3), np.uint8)).resize((WIDTH, HEIGHT))
    offsets = np.linspace(0, 120, classes)[labels][..., None]
    return (background + offsets + rng.integers(0, 30, (HEIGHT, WIDTH, 3))).astype(np.uint8), labels


def write_scenes(root, numbers, image="images/{n}.png", mask="masks/{n}.png", values=(0, 1)):
    """Writes a pair per number to the path templates, and returns the labels by image path."""
    labels_by_image = {}
    for number in numbers:
        pixels, labels = generate_scene(number, len(values))
        labels_by_image[save_image(root / image.format(n=number), pixels)] = labels
        save_image(root / mask.format(n=number), np.array(values)[labels])
    return labels_by_image


def save_tiff(path, array, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, array, **options)
    return path


def load_dataset(root, **settings):
    dataset = DataSource(str(root), **settings).load(list(SPLIT_ALIASES))
    dataset.validate_splits("train", "val")
    return dataset


def read_labels_by_image(dataset):
    return {pair.image: dataset.reader.read_pair(pair)[1] for pair in dataset.stats}


def assert_dataset_labels(root, expected, **settings):
    """Asserts that `root` loads exactly the `expected` labels, with matching pixel counts."""
    dataset = load_dataset(root, **settings)
    actual = read_labels_by_image(dataset)
    assert actual.keys() == expected.keys()
    for image, labels in expected.items():
        np.testing.assert_array_equal(actual[image], labels, str(image))
    pixel_counts = sum(dataset.count_class_pixels(split).sum(0) for split in dataset.splits)
    all_labels = np.concatenate([labels.ravel() for labels in actual.values()]) % len(pixel_counts)
    assert pixel_counts.tolist() == np.bincount(all_labels, minlength=len(pixel_counts)).tolist()
    return dataset


# Every format annotates the same regions: a wall, a window in it, and a hole in the window.
BLOCKS = {"wall": (4, 4, 40, 36), "fenêtre": (10, 10, 30, 30), "background": (16, 16, 20, 20)}
ANNOTATED_LABELS = np.zeros((HEIGHT, WIDTH), np.int16)
for index, (left, top, right, bottom) in zip((1, 2, 0), BLOCKS.values(), strict=True):
    ANNOTATED_LABELS[top:bottom, left:right] = index


def get_block_corners(name, inset=0):
    """Returns a block's polygon. Formats that include the boundary pixels need `inset=1`."""
    left, top, right, bottom = np.subtract(BLOCKS[name], (0, 0, inset, inset)).tolist()
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def encode_run_lengths(mask):
    flat = np.append(False, mask.ravel())
    return np.diff(np.flatnonzero(np.diff(flat)), prepend=0, append=mask.size).tolist()


def write_coco(root):
    hole = get_block_corners("background")[::-1]
    wall = np.array([*get_block_corners("wall"), [4, 4], *hole, [16, 20], [4, 4]])
    window = {"counts": encode_run_lengths((ANNOTATED_LABELS == 2).T), "size": [HEIGHT, WIDTH]}
    document = {
        "categories": [
            {"id": 0, "name": "house", "supercategory": "none"},
            {"id": 7, "name": "wall", "supercategory": "house"},
            {"id": 3, "name": "fenêtre", "supercategory": "house"},
            {"id": 9, "name": "wall", "supercategory": "house"},
        ],
        "images": [
            {"id": n + 5, "file_name": f"{n}.jpg", "width": WIDTH, "height": HEIGHT} for n in (0, 1)
        ],
        "annotations": [
            {"image_id": n + 5, "category_id": category, "segmentation": shape}
            for n in (0, 1)
            for category, shape in ((3, window), (7 + 2 * n, [wall.ravel().tolist()]))
        ],
    }
    return _write_annotation_file(
        root, "train/{n}.jpg", "train/_annotations.coco.json", _to_json(document)
    )


def write_yolo(root):
    keyhole = [[15, 15], [15, 20], [20, 20], [20, 15], [15, 15]]
    lines = []
    for index, name in ((1, "fenêtre"), (0, "wall")):
        points = [*get_block_corners(name, 1), get_block_corners(name)[0], *keyhole]
        coordinates = (np.add(points, 0.5) / (WIDTH, HEIGHT)).ravel()
        lines.append(f"{index} " + " ".join(f"{value:.4f}" for value in coordinates))
    for n in (0, 1):
        _write_annotation_file(
            root, "images/train/{n}.jpg", f"labels/train/{n}.txt", "\n".join(lines) + "\n"
        )
    settings = "path: /elsewhere\ntrain: images/train\nnames:\n  0: wall\n  1: fenêtre\n"
    return _write_annotation_file(root, "images/train/{n}.jpg", "data.yaml", settings)


def write_labelme(root):
    bitmap = io.BytesIO()
    Image.new("L", (20, 20), 1).save(bitmap, "PNG")
    window = {"shape_type": "mask", "mask": base64.b64encode(bitmap.getvalue()).decode()}
    shapes = [
        {"label": "wall", "points": get_block_corners("wall", 1), "shape_type": "polygon"},
        {"label": "fenêtre", "points": get_block_corners("fenêtre", 1)[::2], **window},
        {"label": "_background_", "points": [[19, 19], [16, 16]], "shape_type": "rectangle"},
    ]
    _write_annotation_file(
        root, "{n}.jpg", "labels.txt", "__ignore__\n_background_\nwall\nfenêtre\n"
    )
    for n in (1, 0):
        document = {"shapes": shapes, "imagePath": f"..\\photos\\{n}.jpg", "imageData": None}
        document |= {"imageHeight": HEIGHT, "imageWidth": WIDTH}
        path = _write_annotation_file(root, "{n}.jpg", f"{n}.json", _to_json(document))
    return path


def write_cvat(root):
    wall = ";".join(f"{x},{y}" for x, y in get_block_corners("wall"))
    lengths = encode_run_lengths(np.ones((20, 20), bool))
    shapes = f"""
    <box label="background" xtl="16" ytl="16" xbr="20" ybr="20" z_order="2"/>
    <mask label="fenêtre" rle="{str(lengths)[1:-1]}" left="10" top="10" width="20" height="20"/>
    <polygon label="wall" points="{wall}" z_order="-1"/>
    <tag label="sunny"/>"""
    images = "".join(
        f'  <image id="{n}" name="{n}.jpg" width="{WIDTH}" height="{HEIGHT}">{shapes}\n  </image>\n'
        for n in (0, 1)
    )
    label_types = {"wall": "any", "fenêtre": "mask", "sunny": "tag"}
    labels = "".join(
        f"<label><name>{n}</name><type>{t}</type></label>" for n, t in label_types.items()
    )
    text = f"<annotations>\n  <meta><job><labels>{labels}</labels></job></meta>\n{images}</annotations>"
    declaration = '<?xml version="1.0" encoding="utf-8"?>\n'
    return _write_annotation_file(root, "images/{n}.jpg", "annotations.xml", declaration + text)


ANNOTATION_WRITERS = {
    "coco": write_coco,
    "yolo": write_yolo,
    "labelme": write_labelme,
    "cvat": write_cvat,
}


def _to_json(document):
    return json.dumps(document, ensure_ascii=False)


def _write_annotation_file(root, images, name, text):
    """Writes two images and an annotation file, and returns the annotation file's path."""
    for n in (0, 1):
        save_image(root / images.format(n=n), generate_scene(n)[0])
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (root / name).write_text(text, encoding="utf-8")
    return root / name
