"""Tests the COCO, YOLO, Labelme and CVAT label sources, and a user-defined one."""

import json
import shutil
from dataclasses import dataclass

import gin
import numpy as np
import pycocotools.mask
import pytest

from rlseg.configuration.loading import configure
from rlseg.data.data_source import DataSource
from rlseg.data.label_values import IGNORED
from rlseg.data.labels.rasterization import rasterize_drawing
from rlseg.data.labels.regions import PillowShape, Polygons
from rlseg.data.pairs import Drawing
from rlseg.data.sources.annotations import Annotated, collect
from rlseg.utils import documents
from rlseg.utils.errors import UserError
from tests.data.directories import (
    ANNOTATED_LABELS,
    ANNOTATION_WRITERS,
    HEIGHT,
    WIDTH,
    generate_scene,
    get_block_corners,
    load_dataset,
    read_labels_by_image,
)
from tests.helpers import save_image


def edit_json(path, mutate):
    document = json.loads(path.read_bytes())
    mutate(document)
    path.write_text(json.dumps(document))


def replace_text(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


def assert_both_images_labelled(dataset, expected=ANNOTATED_LABELS):
    actual = list(read_labels_by_image(dataset).values())
    np.testing.assert_array_equal(actual, [expected] * 2)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("tool", ANNOTATION_WRITERS)
def test_each_format_preserves_classes_overlaps_and_holes(tmp_path, tool, encoding):
    path = ANNOTATION_WRITERS[tool](tmp_path)
    path.write_bytes(path.read_text(encoding="utf-8").replace("\n", "\r\n").encode(encoding))
    dataset = load_dataset(tmp_path)
    assert dataset.classes.names == ["background", "wall", "fenêtre"]
    assert_both_images_labelled(dataset)
    assert dataset.count_class_pixels("val")[0].tolist() == [
        *np.bincount(ANNOTATED_LABELS.ravel()),
        0,
    ]
    np.testing.assert_array_equal(
        dataset.reader.read_labels(dataset.splits["val"][0]), ANNOTATED_LABELS
    )


def test_polygons_match_pycocotools_beyond_image_borders():
    rng = np.random.default_rng(0)
    mismatch_count = 0
    foreground_count = 0
    for outline in rng.uniform(-15, 60, (40, 10)).round(2).tolist():
        rle = pycocotools.mask.frPyObjects([outline], HEIGHT, WIDTH)
        actual = rasterize_drawing(
            Drawing([Polygons("a", [outline])]), (WIDTH, HEIGHT), lambda name: 1, 0
        )
        mismatch_count += (actual != pycocotools.mask.decode(rle)[..., 0]).sum()
        foreground_count += actual.sum()
    assert mismatch_count < foreground_count / 1000  # a pixel's centre may lie on the outline


def test_coco_compressed_rle_is_decoded(tmp_path):
    rle = pycocotools.mask.encode(np.asfortranarray(ANNOTATED_LABELS == 2))

    def compress_counts(document):
        for annotation in document["annotations"][::2]:
            annotation["segmentation"]["counts"] = rle["counts"].decode()

    edit_json(ANNOTATION_WRITERS["coco"](tmp_path), compress_counts)
    assert_both_images_labelled(load_dataset(tmp_path))


def test_official_coco_layout_takes_splits_from_file_names(tmp_path):
    path = ANNOTATION_WRITERS["coco"](tmp_path / "source")
    for split in ("train2017", "val2017"):
        shutil.copytree(path.parent, tmp_path / "coco" / split, ignore=lambda *_: [path.name])
        (tmp_path / "coco/annotations").mkdir(exist_ok=True)
        shutil.copy(path, tmp_path / f"coco/annotations/instances_{split}.json")
        (tmp_path / f"coco/annotations/captions_{split}.json").write_text('{"images": []}')
    splits = load_dataset(tmp_path / "coco").splits
    directories = {
        split: [pair.image.parent.name for pair in pairs] for split, pairs in splits.items()
    }
    assert directories == {"train": ["train2017"] * 2, "val": ["val2017"] * 2}


def test_yolo_reads_yaml_splits_and_missing_label_file_as_background(tmp_path):
    settings = ANNOTATION_WRITERS["yolo"](tmp_path)
    for directory in ("images", "labels"):
        shutil.copytree(tmp_path / directory / "train", tmp_path / directory / "march")
    (tmp_path / "labels/march/1.txt").unlink()
    replace_text(settings, "names:", "val: ../images/march\nnames:")
    dataset = load_dataset(tmp_path)
    assert [dataset.reader.read_labels(pair).max() for pair in dataset.splits["val"]] == [2, 0]
    replace_text(settings, "wall", "no")
    assert load_dataset(tmp_path).classes.names == ["background", "no", "fenêtre"]


def test_labelme_skips_unlabelled_images(tmp_path):
    ANNOTATION_WRITERS["labelme"](tmp_path)
    for index in range(2, 12):
        save_image(tmp_path / f"{index}.jpg", generate_scene(index)[0])
    dataset = load_dataset(tmp_path)
    assert_both_images_labelled(dataset)
    assert "10 unpaired image files" in dataset.description


def test_stored_classes_are_matched_by_name_in_any_format(tmp_path):
    ANNOTATION_WRITERS["cvat"](tmp_path / "first")
    reader = load_dataset(tmp_path / "first", merge={"wall": "fenêtre"}).reader
    path = ANNOTATION_WRITERS["coco"](tmp_path / "second")
    edit_json(path, lambda document: document["categories"].reverse())
    source = DataSource(str(tmp_path / "second"))
    assert_both_images_labelled(source.load(reader=reader), ANNOTATED_LABELS > 0)
    replace_text(path, "wall", "door")
    with pytest.raises(UserError, match="holds door"):
        source.load(reader=reader).validate_splits("train")


def test_box_only_object_is_ignored_instead_of_background(tmp_path):
    boxes = [{"image_id": image_id, "category_id": 7, "bbox": [0, 0, 8, 8]} for image_id in (5, 6)]
    edit_json(
        ANNOTATION_WRITERS["coco"](tmp_path), lambda document: document["annotations"].extend(boxes)
    )
    expected = ANNOTATED_LABELS.copy()
    expected[:8, :8][ANNOTATED_LABELS[:8, :8] == 0] = IGNORED
    assert_both_images_labelled(load_dataset(tmp_path), expected)


def test_thin_gaps_between_polygons_are_ignored(tmp_path):
    annotations = [
        {
            "image_id": image_id,
            "category_id": category,
            "segmentation": [[x0, 0, x1, 0, x1, 40, x0, 40]],
        }
        for image_id in (5, 6)
        for category, x0, x1 in ((7, 0, 20), (3, 21, 48))
    ]
    edit_json(
        ANNOTATION_WRITERS["coco"](tmp_path),
        lambda document: document.update(annotations=annotations),
    )
    assert_both_images_labelled(
        load_dataset(tmp_path), np.tile([0] * 20 + [IGNORED] + [1] * 27, (HEIGHT, 1))
    )


def write_boxes_only(root, tool):
    path = ANNOTATION_WRITERS[tool](root)
    if tool == "coco":
        box = {"segmentation": [], "bbox": [1, 1, 5, 5]}
        edit_json(path, lambda document: [item.update(box) for item in document["annotations"]])
    elif tool == "cvat":
        replace_text(path, "<polygon", "<polyline")
        replace_text(path, "<mask", "<points")
    for path in root.glob("?.json"):
        edit_json(path, lambda document: document.update(shapes=document["shapes"][2:]))
    for path in root.glob("labels/*/*"):
        path.write_text("0 0.5 0.5 0.2 0.2")


@pytest.mark.parametrize("tool", ANNOTATION_WRITERS)
def test_box_only_annotations_are_rejected(tmp_path, tool):
    write_boxes_only(tmp_path, tool)
    with pytest.raises(UserError, match="only boxes"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("tool", "old", "new", "message"),
    [
        ("coco", '"1.jpg"', '"7.jpg"', r"labels 7\.jpg, which is missing"),
        ("coco", '"width": 48', '"width": 96', "is 48x40, but .* is 96x40"),
        ("coco", "[[4, 4,", "[[4e9, 4,", "far outside"),
        ("labelme", '"polygon"', '"star"', "has a star"),
        ("yolo", "  0: wall\n", "", r"0\.txt, line 2: there is no class 0"),
        ("cvat", 'rle="0, ', 'rle="5, ', "do not add up"),
        ("cvat", "<annotations>", '<!DOCTYPE a [<!ENTITY b "c">]><annotations>', "cannot be read"),
    ],
)
def test_invalid_annotation_error_names_the_cause(tmp_path, tool, old, new, message):
    replace_text(ANNOTATION_WRITERS[tool](tmp_path), old, new)
    with pytest.raises(UserError, match=message):
        load_dataset(tmp_path)


def test_oversized_file_is_rejected_before_reading(tmp_path):
    with ANNOTATION_WRITERS["coco"](tmp_path).open("ab") as file:
        file.truncate(documents.MAX_BYTES + 1)
    with pytest.raises(UserError, match="over 1,024 MB"):
        load_dataset(tmp_path)


@gin.configurable
@dataclass(frozen=True)
class ConstantWallSource:
    def find(self, listing):
        drawing = Drawing([PillowShape("wall", "polygon", np.ravel(get_block_corners("wall", 1)))])
        return collect(
            "walls", listing, [Annotated(path, path, drawing) for path in listing.image_files]
        )


def test_custom_label_source_is_bound_with_gin(tmp_path):
    ANNOTATION_WRITERS["coco"](tmp_path)
    line = "DataSource.sources = [@ConstantWallSource()]"
    configure(["custom.gin"], [line], data_only=True, DATA_DIR=str(tmp_path))
    assert DataSource().load().count_class_pixels("val").tolist() == [
        [48 * 40 - 36 * 32, 36 * 32, 0]
    ]
