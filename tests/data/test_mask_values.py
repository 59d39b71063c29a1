"""Inference of which mask values are classes, blurred edges, instance IDs or unlabelled."""

import io

import numpy as np
import pytest
from PIL import Image, ImageFilter

from rlseg.data.audit import get_scribble_hint
from rlseg.data.label_values import IGNORED
from rlseg.data.labels.class_tables import read_class_table
from rlseg.utils.errors import UserError
from tests.data.directories import (
    assert_dataset_labels,
    generate_scene,
    load_dataset,
    save_tiff,
    write_scenes,
)
from tests.helpers import save_image


def write_masks(root, make_mask, class_count=2, suffix=".png"):
    """Saves `make_mask(image, labels)` as each mask, and returns the labels by image path."""
    expected = {}
    for n in range(4):
        image, labels = generate_scene(n, class_count)
        expected[save_image(root / f"images/{n}.png", image)] = labels
        write = save_tiff if suffix == ".tif" else save_image
        write(root / f"masks/{n}{suffix}", make_mask(image, labels))
    return expected


def round_trip_jpeg(mask):
    file = io.BytesIO()
    Image.fromarray(mask).save(file, "JPEG")
    return Image.open(file)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ((0, 128, 255), np.uint8),
        ((1, 2, 3), np.uint8),
        ((0, 10, 20), np.uint8),
        ((-1, 1), np.int8),
        ((0, 32768, 65535), np.uint16),
        ((0, 1, 2), np.float64),
    ],
)
def test_each_value_is_a_class_and_keeps_its_code(tmp_path, values, dtype):
    expected = write_masks(tmp_path, lambda _, x: np.array(values, dtype)[x], len(values), ".tif")
    assert assert_dataset_labels(tmp_path, expected).classes.codes == list(values)


@pytest.mark.parametrize(("void", "dtype"), [(-100, np.int32), (np.nan, float), (255, np.uint8)])
def test_void_values_are_ignored(tmp_path, void, dtype):
    expected = write_masks(tmp_path, lambda _, x: np.array([0, 1, void], dtype)[x], 3, ".tif")
    assert_dataset_labels(
        tmp_path, {image: np.array([0, 1, IGNORED])[x] for image, x in expected.items()}
    )


@pytest.mark.parametrize(
    ("make_mask", "suffix"),
    [
        (lambda _, x: x * 255, ".jpg"),
        (lambda _, x: np.dstack([x * 255, x * 0, x * 0]), ".jpg"),
        (lambda _, x: round_trip_jpeg(x * 255).convert("RGB"), ".png"),
        (lambda _, x: Image.fromarray(x * 255).filter(ImageFilter.GaussianBlur(0.5)), ".png"),
        (lambda image, x: np.dstack([image * 0, x * 255]), ".png"),
        (lambda _, x: np.dstack([x * 0 + 255, x * 100]), ".png"),
        (lambda image, x: np.dstack([image, x * 255]), ".png"),
    ],
    ids=[
        "JPEG",
        "red JPEG",
        "decoded JPEG",
        "smoothed",
        "black foreground",
        "translucent foreground",
        "cut-out",
    ],
)
def test_binary_masks_are_detected(tmp_path, make_mask, suffix):
    (tmp_path / "classes.txt").write_text("wall\ncrack")
    expected = write_masks(tmp_path, make_mask, suffix=suffix)
    assert assert_dataset_labels(tmp_path, expected).classes.names == ["wall", "crack"]


def test_one_patch_of_254_is_white(tmp_path):
    expected = write_scenes(tmp_path, range(4), values=(0, 255))
    mask = generate_scene(0)[1] * 255
    mask.ravel()[np.flatnonzero(mask)[:4]] = 254
    save_image(tmp_path / "masks/0.png", mask)
    assert_dataset_labels(tmp_path, expected)


def test_two_colours_of_one_brightness_in_jpeg_are_not_merged(tmp_path):
    colours = np.array([(0, 0, 0), (255, 0, 0), (0, 128, 0)])
    write_masks(tmp_path, lambda _, x: colours[x], 3, ".jpg")
    with pytest.raises(UserError, match="is a JPEG"):
        load_dataset(tmp_path)


def write_grids(root, get_values):
    """Writes masks in which each of `get_values(n)` fills one cell of a grid."""
    expected = {}
    for n in range(6):
        cells = np.resize(np.append(get_values(n), np.zeros(120, int)), (10, 12))
        mask = cells.repeat(4, 0).repeat(4, 1)
        expected[save_image(root / f"images/{n}.png", generate_scene(n)[0])] = mask
        save_image(root / f"masks/{n}.png", mask, np.uint16)
    return expected


@pytest.mark.parametrize(
    "get_instance_ids",
    [lambda n: np.arange(1, 30 + 9 * n), lambda n: np.arange(1, 9) + 250 + 8 * n],
)
def test_instance_ids_are_rejected_unless_merged(tmp_path, get_instance_ids):
    expected = write_grids(tmp_path, get_instance_ids)
    with pytest.raises(UserError, match=r"DataSource\.merge"):
        load_dataset(tmp_path)
    assert_dataset_labels(
        tmp_path, {image: x > 0 for image, x in expected.items()}, merge={"cell": "1-"}
    )


def test_many_real_classes_are_read(tmp_path):
    assert_dataset_labels(tmp_path, write_grids(tmp_path, lambda n: (np.arange(16) + 7 * n) % 40))


def test_classes_are_merged_and_dropped_by_one_setting(tmp_path):
    expected = write_scenes(tmp_path, range(4), values=range(4))
    (tmp_path / "classes.txt").write_text("road\ncar\nsmoke\nbus")
    merged = {image: np.array([0, 1, IGNORED, 1])[x] for image, x in expected.items()}
    dataset = assert_dataset_labels(tmp_path, merged, merge={"vehicle": ["car", 3], None: "smoke"})
    assert dataset.classes.names == ["road", "vehicle"]
    with pytest.raises(UserError, match="Did you mean bus"):
        load_dataset(tmp_path, merge={"vehicle": ["buss"]})


def test_scribbles_are_read_and_reported(tmp_path):
    scribbles = np.zeros((40, 48), int)
    scribbles[5, 4:40] = 1
    scribbles[20:22, 4:40] = 2
    expected = write_masks(tmp_path, lambda *_: scribbles)
    assert "DataSource.ignore = ['class 0']" in get_scribble_hint(load_dataset(tmp_path))
    dataset = assert_dataset_labels(
        tmp_path, dict.fromkeys(expected, scribbles - 1), ignore=["class 0"]
    )
    assert "Most pixels have no label" in get_scribble_hint(dataset)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.txt", "#classes\nsky 0\nbig cat 128\n"),
        ("classes.txt", "Class names:\n0: sky\n128: big cat"),
        ("classes.txt", "id name\n0 sky\n128 big cat"),
        ("classes.txt", "sky=0\nbig cat=128"),
        ("classes.csv", "index,name,pixel_value\n0,sky,0\n1,big cat,128"),
        ("classes.csv", "label,name\n0,sky\n128,big cat"),
        ("classes.csv", "id,label\n0,sky\n128,big cat"),
        ("classes.csv", "sky,0\nbig cat,128"),
        ("dataset.json", '{"labels": {"big cat": 128, "sky": 0}}'),
        ("dataset.json", '{"labels": {"0": "sky", "128": "big cat"}}'),
    ],
)
def test_tables_with_values(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_class_table(tmp_path / name) == [("sky", 0, None), ("big cat", 128, None)]


@pytest.mark.parametrize(
    "names", [["class 1", "class 2"], ["background", "grade 1", "grade 2"], ["no label", "label"]]
)
@pytest.mark.parametrize("heading", ["", "# Made in May\n", "// names\n"])
def test_names_resembling_headers_or_values_are_preserved(tmp_path, names, heading):
    (tmp_path / "classes.txt").write_text(heading + "\n".join(names))
    assert read_class_table(tmp_path / "classes.txt") == [(n, i, None) for i, n in enumerate(names)]


def test_unrelated_tables_are_skipped_and_names_match_one_based_values(tmp_path):
    expected = write_scenes(tmp_path, range(4), values=(1, 2, 3))
    (tmp_path / "classification_results.csv").write_text("epoch,loss\n1,0.5")
    (tmp_path / "class_of_image.csv").write_text("id,name\n1,0.png\n2,1.png")
    assert assert_dataset_labels(tmp_path, expected).classes.names == [
        "class 1",
        "class 2",
        "class 3",
    ]
    (tmp_path / "classes.txt").write_text("name\npet\nground\nborder")
    assert assert_dataset_labels(tmp_path, expected).classes.names == ["pet", "ground", "border"]


def test_names_match_grey_levels_in_order_and_a_title_is_rejected(tmp_path):
    expected = write_scenes(tmp_path, range(4), values=(0, 128, 255))
    (tmp_path / "classes.txt").write_text("background\ncup\ndisc")
    assert assert_dataset_labels(tmp_path, expected).classes.names == ["background", "cup", "disc"]
    write_scenes(tmp_path, range(4), values=(0, 1, 2))
    (tmp_path / "classes.txt").write_text("Eye study\nbackground\ncup\ndisc")
    with pytest.raises(UserError, match="'Eye study' seems to be the class table's title"):
        load_dataset(tmp_path)


def test_three_slices_saved_as_colours_are_not_read_as_colours(tmp_path):
    for n, labels in enumerate(write_masks(tmp_path, lambda _, x: x, suffix=".tif").values()):
        stack = np.array([labels, labels[::-1], labels * 0])
        save_tiff(tmp_path / f"masks/{n}.tif", stack, photometric="rgb", planarconfig="separate")
    with pytest.raises(UserError, match="If they are slices"):
        load_dataset(tmp_path)
