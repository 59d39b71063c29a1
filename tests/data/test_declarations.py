"""Tests the precedence of declarations over tool layouts over inference, and its verification."""

import json
import re
import shlex
import shutil
import zipfile

import numpy as np
import pytest
from PIL import Image

from rlseg.data.image_io.images import list_files
from rlseg.data.label_values import IGNORED
from rlseg.data.sources.discovery import find_pairs
from rlseg.data.sources.label_source import DirectoryListing
from rlseg.utils.errors import UserError
from tests.data.directories import (
    ANNOTATED_LABELS,
    ANNOTATION_WRITERS,
    assert_dataset_labels,
    generate_scene,
    load_dataset,
    write_scenes,
)
from tests.helpers import call_command, save_image

PALETTE = np.uint8([(0, 0, 0), (128, 0, 0), (0, 128, 0)])


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def save_palette_mask(path, labels):
    mask = Image.fromarray(np.uint8(labels))
    mask.putpalette(PALETTE.ravel().tolist())
    save_image(path, mask)


def blend_over_grey(image, labels):
    return image.mean(-1, keepdims=True) / 2 + PALETTE[labels] / 2


def blend_over_colour(image, labels):
    return np.where(labels[..., None], image * 0.4 + PALETTE[labels] * 1.2, image)


def draw_outlines(image, labels):
    return np.where(np.any(np.gradient(labels), 0)[..., None], (255, 255, 0), image)


def convert_to_grey(image, labels):
    return image.mean(-1)


def write_versions(root, images, masks, derivatives=None):
    """Writes five scenes under each pattern, and returns the labels of the first of `images`."""
    expected = {}
    for index in range(5):
        image, labels = generate_scene(index, 3)
        paths = [save_image(root / pattern.format(index), image) for pattern in images]
        expected |= dict.fromkeys(paths[:1], labels)
        for pattern, values in masks.items():
            save_palette_mask(root / pattern.format(index), np.array(values)[labels])
        for pattern, derive in (derivatives or {}).items():
            save_image(root / pattern.format(index), derive(image, labels))
    return expected


def run_suggested_commands(root, message):
    """Checks the error, runs each command that it suggests, and returns their --images."""
    with pytest.raises(UserError, match=message) as error:
        load_dataset(root)
    commands = list(map(shlex.split, re.findall(r"rlseg\.check_data (.*)", str(error.value))))
    for flags in commands:
        assert call_command("check_data", *flags, "--output", root.parent / "report.json") == 0
    return [flags[flags.index("--images") + 1] for flags in commands]


@pytest.mark.parametrize("mask_directory", ["SegmentationClass", "SegmentationClassPNG", "Class"])
def test_labelme2voc_previews_and_object_masks_are_skipped(tmp_path, mask_directory):
    masks = {f"{mask_directory}/{{}}.png": (0, 1, 2), "SegmentationObject/{}.png": (0, 2, 1)}
    names = "Class", "Object"
    previews = {f"Segmentation{name}Visualization/{{}}.jpg": blend_over_grey for name in names}
    assert_dataset_labels(
        tmp_path, write_versions(tmp_path, ["JPEGImages/{}.jpg"], masks, previews)
    )


@pytest.mark.parametrize("settings", [{}, {"images": "*/img.png", "masks": "*/label.png"}])
def test_each_mask_is_mapped_through_its_label_names(tmp_path, settings):
    previews = {"{}_json/label_viz.png": blend_over_grey}
    expected = write_versions(tmp_path, ["{}_json/img.png"], {}, previews)
    for index, (path, labels) in enumerate(expected.items()):
        values, names = [((0, 1, 2), "leaf\nstone"), ((0, 2, 1), "stone\nleaf")][index % 2]
        save_palette_mask(path.with_name("label.png"), np.array(values)[labels])
        write_text(path.with_name("label_names.txt"), f"_background_\n{names}\n")
    dataset = assert_dataset_labels(tmp_path, expected, **settings)
    assert dataset.classes.names == ["background", "leaf", "stone"]
    write_text(tmp_path / "0_json/label_names.txt", "_background_\nleaf\n")
    with pytest.raises(UserError, match="no line for the value 2"):
        load_dataset(tmp_path)
    (tmp_path / "0_json/label_names.txt").unlink()
    with pytest.raises(UserError, match=r"label_names\.txt is missing"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_image_that_contains_its_labels_is_rejected(tmp_path, suffix):
    root = tmp_path / "data"
    write_versions(root, [], {"b/{}.png": (0, 1, 2)}, {f"a/{{}}.{suffix}": blend_over_grey})
    assert run_suggested_commands(root, "colours of its own labels") == [f"a/*.{suffix}"]


@pytest.mark.parametrize(
    "derive", [blend_over_grey, blend_over_colour, draw_outlines, convert_to_grey]
)
def test_pairing_with_derived_image_is_rejected(tmp_path, derive):
    root = tmp_path / "data"
    masks = {"b/{}.png": (0, 1, 2)}
    write_versions(root, ["camera/{}_raw.png"], masks, {"a/{}.png": derive})
    assert run_suggested_commands(root, "is derived from") == ["camera/*_raw.png"]


@pytest.mark.parametrize("derive", [blend_over_grey, blend_over_colour, draw_outlines])
def test_pairing_with_original_image_is_accepted(tmp_path, derive):
    masks = {"b/{}.png": (0, 1, 2)}
    derivatives = {"c/{}_checked.png": derive}
    assert_dataset_labels(tmp_path, write_versions(tmp_path, ["a/{}.png"], masks, derivatives))


def test_scene_used_twice_is_rejected(tmp_path):
    root = tmp_path / "data"
    masks = {"one/gt/{}.png": (0, 1, 2), "two/gt/{}.png": (0, 2, 1)}
    write_versions(root, ["one/{}.png"], masks, {"two/{}.png": draw_outlines})
    assert "one/*.png" in run_suggested_commands(root, "one scene twice")


def test_labelmap_selects_the_directory_with_its_colours(tmp_path):
    expected = write_versions(tmp_path, ["frames/{}.png"], {"first/{}.png": (0, 2, 1)})
    colours = np.uint8([(9, 9, 40), (250, 50, 83), (50, 183, 250)])
    for path, labels in expected.items():
        save_image(tmp_path / "second" / path.name, colours[labels])
    write_text(tmp_path / "labelmap.txt", "soil:9,9,40::\nleaf:250,50,83::\nstone:50,183,250::\n")
    assert assert_dataset_labels(tmp_path, expected).classes.names == ["soil", "leaf", "stone"]


def test_all_zero_masks_are_labels(tmp_path):
    expected = write_scenes(tmp_path, range(3), "crack/{n}.jpg", "crack/{n}.png", (0, 255))
    for index in range(3, 12):
        image, labels = generate_scene(index, 1)
        expected[save_image(tmp_path / f"free/{index}.jpg", image)] = labels
        save_image(tmp_path / f"free/{index}.png", labels)
    assert_dataset_labels(tmp_path, expected)


def test_unverified_listing_pairs_as_run_format_2(tmp_path):
    masks = {"{}/label.png": (0, 1, 2)}
    previews = {"{}/label_viz.png": blend_over_grey}
    write_versions(tmp_path, ["{}/img.png"], masks, previews)
    write_text(tmp_path / "0/label_names.txt", "_background_\nleaf\nstone\n")
    images = [tmp_path / f"{index}/label_viz.png" for index in (0, 2, 3)]
    result = find_pairs(
        DirectoryListing(tmp_path, list_files(tmp_path), images, verify=False), None, None
    )
    assert [(pair.image, pair.drawing) for pair in result.splits["train"]] == [
        (image, None) for image in images
    ]


def test_excluded_image_does_not_resolve_to_another_of_its_name(tmp_path):
    shutil.copytree(ANNOTATION_WRITERS["coco"](tmp_path).parent, tmp_path / "test")
    images = sorted(tmp_path.glob("train/*.jpg"))
    result = find_pairs(
        DirectoryListing(tmp_path, list_files(tmp_path), images, verify=False), None, None
    )
    assert {split: len(pairs) for split, pairs in result.splits.items()} == {"train": 2}
    assert not result.problems


@pytest.mark.parametrize("tool", ANNOTATION_WRITERS)
def test_annotations_take_precedence_over_masks(tmp_path, tool):
    ANNOTATION_WRITERS[tool](tmp_path)
    images = sorted(tmp_path.rglob("*.jpg"))
    for index, image in enumerate(images):
        save_image(image.with_name(f"{index}_mask.png"), generate_scene(index)[1])
    assert_dataset_labels(tmp_path, dict.fromkeys(images, ANNOTATED_LABELS))


def test_few_annotations_with_many_masks_are_rejected(tmp_path):
    ANNOTATION_WRITERS["labelme"](tmp_path)
    write_scenes(tmp_path, range(2, 10))
    with pytest.raises(UserError, match="Labelme JSON labels only 2 images"):
        load_dataset(tmp_path)


def test_labelme_json_without_its_images_does_not_hide_the_export(tmp_path):
    expected = write_versions(tmp_path, ["a{}_json/img.png"], {"a{}_json/label.png": (0, 1, 2)})
    write_text(tmp_path / "a0.json", '{"shapes": [], "imagePath": "a0.jpg"}')
    assert_dataset_labels(tmp_path, expected)


def test_ultralytics_masks_follow_data_yaml(tmp_path):
    expected = {}
    for split, indices in (("a", range(3)), ("b", range(3, 5)), ("unlisted", [5])):
        patterns = f"images/{split}/day/{{n}}.png", f"truth/{split}/day/{{n}}.png"
        expected[split] = write_scenes(tmp_path, indices, *patterns, values=(7, 1, 0, 9))
    write_text(
        tmp_path / "roads.yaml",
        "train: images/a\nval: images/b\nmasks_dir: truth\nnames: [road, car, bus]\n"
        "label_mapping: {0: ignore_label, 2: null, 7: 0, 9: 1}\n",
    )
    lookup = np.array([0, 1, IGNORED, 1])
    labels = {path: lookup[values] for path, values in (expected["a"] | expected["b"]).items()}
    dataset = assert_dataset_labels(tmp_path, labels)
    assert dataset.classes.names == ["road", "car", "bus"]
    assert [pair.image for pair in dataset.splits["val"]] == list(expected["b"])
    assert_dataset_labels(tmp_path, labels, merge={"vehicle": ["car", "bus"]})
    (tmp_path / "truth").rename(tmp_path / "other")
    with pytest.raises(UserError, match="masks_dir"):
        load_dataset(tmp_path)


def test_yolo_reads_only_listed_directories_recursively(tmp_path):
    settings = ANNOTATION_WRITERS["yolo"](tmp_path)
    for directory in ("north/images/may", "south/images/june", "unlisted/images"):
        shutil.copytree(tmp_path / "images/train", tmp_path / "images" / directory)
        labels = tmp_path / "images" / directory.replace("images", "labels")
        shutil.copytree(tmp_path / "labels/train", labels)
    for index, path in enumerate(sorted(tmp_path.glob("images/south/images/june/*"))):
        save_image(path, generate_scene(10 + index)[0])
    empty = save_image(tmp_path / "images/south/images/july/2.jpg", generate_scene(2)[0])
    write_text(settings, "train: [images/train, images/north]\nval: images/south\nnames: [a, b]")
    dataset = load_dataset(tmp_path)
    assert [len(dataset.splits[split]) for split in ("train", "val")] == [4, 3]
    assert [pair.image for pair in dataset.stats if not dataset.reader.read_labels(pair).any()] == [
        empty
    ]


def test_cvat_subsets_may_repeat_names(tmp_path):
    path = ANNOTATION_WRITERS["cvat"](tmp_path)
    text = path.read_text(encoding="utf-8").replace('name="1.jpg"', 'name="0.jpg" subset="Valid"')
    write_text(path, text.replace('id="0"', 'id="0" subset="Train"'))
    for index, subset in enumerate(("Train", "Valid")):
        (tmp_path / "images" / subset).mkdir()
        (tmp_path / f"images/{index}.jpg").rename(tmp_path / f"images/{subset}/0.jpg")
    splits = load_dataset(tmp_path).splits
    assert [splits[split][0].image.parent.name for split in splits] == ["Train", "Valid"]


def test_cvat_polylines_are_rejected(tmp_path):
    path = ANNOTATION_WRITERS["cvat"](root := tmp_path / "data")
    polyline = '<polyline label="wall" points="1,1;9,9"/>'
    text = path.read_text(encoding="utf-8").replace('<tag label="sunny"/>', polyline)
    write_text(path, text)
    assert run_suggested_commands(root, "2 polylines") == ["images/*.jpg"]
    write_text(path, re.sub("<(box|mask|polygon) .*", "", text))
    assert run_suggested_commands(root, "2 polylines") == []


@pytest.mark.parametrize("names", [("leaf-1", "leaf-2"), ("Leaf1", "leaf2"), ("leaf", "leaf_2")])
def test_numbered_labelme_names_need_a_merge_or_a_table(tmp_path, names):
    ANNOTATION_WRITERS["labelme"](root := tmp_path / "data")
    (root / "labels.txt").unlink()
    for path in root.glob("*.json"):
        text = path.read_text(encoding="utf-8")
        write_text(path, text.replace("wall", names[0]).replace("fenêtre", names[1]))
    with pytest.raises(UserError, match=r"DataSource\.merge") as error:
        load_dataset(root)
    flags = "--gin_file", "custom.gin", "--data_dir", root, "--output", tmp_path / "report.json"
    write_text(root / "classes.txt", "\n".join(names))
    assert load_dataset(root).classes.names == ["background", *names]
    (root / "classes.txt").unlink()
    assert call_command("check_data", *flags, *shlex.split(str(error.value).splitlines()[-1])) == 0
    report = json.loads((tmp_path / "report.json").read_bytes())
    assert report["train"]["class_names"] == ["background", "leaf"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("via.json", '{"0.png1": {"regions": []}}', "JSON"),
        ("0.geojson", '{"type": "FeatureCollection"}', "GeoJSON"),
        ("train.csv", "id,pixels\n0,1 3 41 3\n", "run lengths"),
        ("0.roi", "Iout", "ImageJ"),
        ("RoiSet.zip", "0001.roi", "ImageJ"),
        ("export.zip", "masks/0.png", "archive"),
    ],
)
def test_error_names_unsupported_label_files(tmp_path, name, content, expected):
    write_versions(tmp_path, ["a/{}.png", "b/{}.png"], {})
    if name.endswith(".zip"):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(content, "")
    else:
        write_text(tmp_path / name, content)
    assert run_suggested_commands(tmp_path, f"{expected}.*{re.escape(name)}") == []


def test_panoptic_segment_ids_are_not_read_as_classes(tmp_path):
    write_scenes(tmp_path, range(3))
    images = [{"id": 0, "file_name": "0.png"}]
    document = {"images": images, "annotations": [{"image_id": 0, "segments_info": []}]}
    write_text(tmp_path / "segments.json", json.dumps(document))
    with pytest.raises(UserError, match=r"segments\.json is COCO panoptic"):
        load_dataset(tmp_path)
