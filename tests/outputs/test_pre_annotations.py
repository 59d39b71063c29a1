"""Tests that pre-annotations rasterize back to their masks, and that edits are preserved."""

import json

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from scipy import ndimage

import rlseg
from rlseg.data.data_source import DataSource
from rlseg.data.labels.rasterization import rasterize_drawing
from rlseg.data.pairs import Drawing
from rlseg.outputs.annotations.directory import AnnotationDirectory
from rlseg.outputs.annotations.formats import FORMATS as FORMAT_TYPES
from rlseg.outputs.annotations.formats import Labelme
from rlseg.outputs.annotations.holes import PolygonWithHoles, join_rings
from rlseg.outputs.annotations.outlines import trace_outlines
from rlseg.outputs.names import find_inputs
from rlseg.utils.output_directory import open_output_directory
from rlseg.utils.output_manifest import hash_contents
from tests.helpers import (
    CLASS_COLOURS,
    call_command,
    make_gin_flags,
    read_file_contents,
    save_image,
)

FORMATS = ["labelme", "coco", "yolo"]
CLASS_NAMES = ["background", "ring", "yes: #1", "wire"]


def create_mask(seed=0):
    """Returns irregular blobs, a ring with an island in its hole, and a line two pixels wide."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(120, 160)), 4)
    rows, columns = np.mgrid[:120, :160]
    labels = np.where(noise > 0.04, 2, 0)
    radius = np.hypot(rows - 60, columns - 50)
    labels[radius < 40] = 1
    labels[radius < 25] = 0
    labels[radius < 8] = 1
    labels[abs(columns - 120 - 15 * np.sin(rows / 15)) < 1] = 3
    return labels.astype(np.uint8)


def write_annotations(tmp_path, format, masks, names=CLASS_NAMES):
    """Writes pre-annotations. An input keeps its first contents, as when another model reruns it."""
    images = {name: np.repeat(mask[..., None] * 60, 3, -1) for name, mask in masks.items()}
    paths = [tmp_path / "in" / name for name in masks]
    for path, image in zip(paths, images.values(), strict=True):
        if not path.exists():
            save_image(path, image)
    inputs = find_inputs(paths, tmp_path / "out")
    with open_output_directory(tmp_path / "out") as output:
        directory = AnnotationDirectory(output.manifest, format, names, inputs)
        transaction = output.begin_transaction()
        annotations = []
        for source, name in zip(inputs, masks, strict=True):
            annotations += directory.stage_image(
                transaction, source, hash_contents(source.path), images[name], masks[name]
            )
        directory.stage_index(transaction, annotations)
        output.commit(transaction)
    return directory.path


def read_labels(directory):
    """Returns each image's per-pixel class names, as training reads them."""
    dataset = DataSource(directory=str(directory)).load()
    dataset.validate_splits("train", "val")
    names = np.array([*dataset.classes.names, "(ignored)"])
    pairs = [*dataset.splits["train"], *dataset.splits["val"]]
    return {pair.image.name: names[dataset.reader.read_pair(pair)[1]] for pair in pairs}


def iou(first, second):
    return (first & second).sum() / (first | second).sum()


@pytest.mark.parametrize("names", [CLASS_NAMES, ["road", *CLASS_NAMES[1:]]])
@pytest.mark.parametrize("format", FORMATS)
def test_pre_annotations_round_trip_to_the_masks(tmp_path, format, names):
    masks = {"a.png": create_mask(), "b.c.jpg": create_mask(1).T, "empty.png": create_mask() * 0}
    labels = read_labels(write_annotations(tmp_path, format, masks, names))
    assert labels.keys() == masks.keys()
    assert set(np.unique(labels["a.png"])) <= {*names, "(ignored)"}
    for image, mask in masks.items():
        for label in np.unique(mask):
            assert iou(labels[image] == names[label], mask == label) >= 0.95, (image, label)


def test_pycocotools_rasterizes_a_simplified_ring_with_its_hole(tmp_path):
    coco = COCO(
        write_annotations(tmp_path, "coco", {"a.png": create_mask()}) / "_annotations.coco.json"
    )
    ring, island = coco.loadAnns(coco.getAnnIds(catIds=coco.getCatIds(catNms=["ring"])))
    assert iou(coco.annToMask(ring) | coco.annToMask(island), create_mask() == 1) >= 0.95
    assert len(ring["segmentation"][0]) / 2 <= 64


def test_a_large_smooth_object_needs_no_more_points_than_a_small_one():
    disc = (np.hypot(*np.mgrid[-500:500, -500:500]) < 400).astype(np.uint8)
    (outline,) = trace_outlines(disc, CLASS_NAMES, Labelme.fill_rule)
    assert len(outline.points) <= 32


@pytest.mark.parametrize("format", FORMATS)
def test_edited_annotations_are_preserved_while_others_are_updated(tmp_path, format):
    directory = write_annotations(
        tmp_path, format, {"a.png": create_mask(1), "b.png": create_mask(2)}
    )
    write_annotations(tmp_path, format, {"a.png": create_mask()})
    name = {"labelme": "a.json", "coco": "_annotations.coco.json", "yolo": "labels/a.txt"}[format]
    (directory / name).write_bytes((directory / name).read_bytes() + b"\n")
    before = read_file_contents(directory)
    write_annotations(tmp_path, format, {"a.png": create_mask(3), "c.png": create_mask(4)})
    assert read_file_contents(directory).items() >= before.items()
    labels = read_labels(directory)
    for image, seed in {"a.png": 0, "b.png": 2, "c.png": 4}.items():
        assert iou(labels[image] == CLASS_NAMES[2], create_mask(seed) == 2) >= 0.95


@pytest.mark.parametrize("format", FORMATS)
def test_another_image_at_a_reused_path_keeps_the_first_annotations(tmp_path, format):
    write_annotations(tmp_path, format, {"a.png": create_mask(1)})
    (tmp_path / "in/a.png").unlink()
    labels = read_labels(write_annotations(tmp_path, format, {"a.png": create_mask(2)}))
    for name, seed in {"a.png": 1, "a-2.png": 2}.items():
        assert iou(labels[name] == CLASS_NAMES[2], create_mask(seed) == 2) >= 0.95


def test_yolo_labels_replace_the_last_images_directory(tmp_path):
    misplaced_path = tmp_path / "out/annotations/labels/siteA/images/x.txt"
    with open_output_directory(tmp_path / "out") as output:
        transaction = output.begin_transaction()
        transaction.write(misplaced_path, b"")
        output.commit(transaction)
    names = "siteA/images/x.png", "siteB/Images/day1/y.png", "siteC/z.png"
    directory = write_annotations(
        tmp_path, "yolo", {name: create_mask(seed) for seed, name in enumerate(names)}
    )
    assert {path.relative_to(directory).as_posix() for path in directory.rglob("*.txt")} == {
        "images/siteA/labels/x.txt",
        "images/siteB/labels/day1/y.txt",
        "labels/siteC/z.txt",
    }
    labels = read_labels(directory)
    for seed, name in enumerate(["x.png", "y.png", "z.png"]):
        assert iou(labels[name] == CLASS_NAMES[2], create_mask(seed) == 2) >= 0.95


def create_porous_mask(holes_per_axis):
    """Returns one object with a rectangular hole of random size in each 12-pixel cell."""
    rng = np.random.default_rng(0)
    labels = np.ones((12 * holes_per_axis,) * 2, np.uint8)
    for row, column in np.ndindex(holes_per_axis, holes_per_axis):
        top, left, bottom, right = rng.integers((1, 1, 8, 8), (4, 4, 12, 12))
        labels[12 * row :, 12 * column :][top:bottom, left:right] = 0
    return labels


@pytest.mark.parametrize("format", FORMATS)
def test_an_object_with_many_holes_is_one_polygon_that_reads_back(tmp_path, format):
    mask = create_porous_mask(12)
    assert len(trace_outlines(mask, CLASS_NAMES, FORMAT_TYPES[format].fill_rule)) == 1
    labels = read_labels(
        write_annotations(tmp_path, format, {"a.png": mask, "b.png": create_mask()})
    )["a.png"]
    assert iou(labels == "ring", mask == 1) >= 0.96
    assert iou(labels == "background", mask == 0) >= 0.96


@pytest.mark.parametrize("format", FORMATS)
def test_one_pixel_holes_are_kept_if_their_class_needs_them(format):
    mask = (np.random.default_rng(0).random((30, 40)) > 0.2).astype(np.uint8)
    fill_rule = FORMAT_TYPES[format].fill_rule
    regions = [
        fill_rule.create_region("1", points)
        for _, points in trace_outlines(mask, CLASS_NAMES, fill_rule)
    ]
    assert iou(rasterize_drawing(Drawing(regions), (40, 30), int, 0) == 0, mask == 0) >= 0.96


@pytest.mark.parametrize("format", FORMATS)
def test_tracing_fills_no_polygon_that_grows_with_the_hole_count(format, monkeypatch):
    """A fill takes superlinear time in its polygon's edges, which would make tracing superlinear."""
    # Both image sizes start from the same tolerance.
    monkeypatch.setattr("rlseg.outputs.annotations.outlines._INITIAL_TOLERANCE_FRACTION", 0)
    fill_rule = FORMAT_TYPES[format].fill_rule

    def record_point_counts(holes_per_axis):
        point_counts = []

        def create_region(name, points):
            point_counts.append(len(points))
            return fill_rule.create_region(name, points)

        trace_outlines(
            create_porous_mask(holes_per_axis),
            CLASS_NAMES,
            fill_rule._replace(create_region=create_region),
        )
        return point_counts

    small = record_point_counts(8)
    large = record_point_counts(16)
    assert max(large) <= max(*small, 32 * 8)
    assert sum(large) <= 4 * 1.2 * sum(small)


@pytest.mark.parametrize("format", FORMATS)
def test_filling_holes_separately_matches_the_joined_polygon(format):
    square = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])
    holes = [square[::-1] * 4 + 8 * np.array(cell) + 3.5 for cell in np.ndindex(7, 7)]
    rings = [square * 58 + 0.5, *holes]
    create_region = FORMAT_TYPES[format].fill_rule.create_region
    regions = PolygonWithHoles("1", rings, create_region), create_region("1", join_rings(rings))
    np.testing.assert_array_equal(
        *(rasterize_drawing(Drawing([region]), (60, 60), int, 0) for region in regions)
    )


def test_conflicting_formats_and_class_ids_are_rejected(tmp_path):
    directory = write_annotations(tmp_path, "yolo", {"a.png": create_mask()})
    before = read_file_contents(directory)
    with pytest.raises(rlseg.UserError, match="contains yolo annotations"):
        write_annotations(tmp_path, "coco", {"b.png": create_mask()})
    with pytest.raises(rlseg.UserError, match="different class IDs"):
        write_annotations(tmp_path, "yolo", {"b.png": create_mask()}, CLASS_NAMES[::-1])
    assert read_file_contents(directory) == before


def test_pre_annotations_apply_exif_orientation(trained, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save_image(tmp_path / "in/rotated.jpg", CLASS_COLOURS[create_mask() % 3][:60], exif=exif)
    save_image(tmp_path / "in/plain.jpg", CLASS_COLOURS[create_mask(1) % 3][60:])
    flags = "--annotations", "labelme", "--output_dir", tmp_path / "out"
    call_command(
        "predict",
        "--run_dir",
        trained,
        *flags,
        *make_gin_flags("EVAL_ROLLOUT_STEPS=0"),
        tmp_path / "in",
    )
    directory = tmp_path / "out/annotations"
    assert (directory / "plain.jpg").read_bytes() == (tmp_path / "in/plain.jpg").read_bytes()
    assert json.loads((directory / "rotated.json").read_bytes())["imageHeight"] == 160
    mask = np.asarray(Image.open(tmp_path / "out/masks/rotated.png"))
    assert iou(read_labels(directory)["rotated.png"] == "ground", mask == 0) >= 0.95
