"""Nodata, grids and georeferences, in inputs and in results."""

import dataclasses
import io
import struct
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from PIL import Image

from rlseg.data.decoding import Decoder
from rlseg.data.image_io.georeference import get_epsg_code, get_transform
from rlseg.data.image_io.pixels import PixelFormat
from rlseg.data.label_values import IGNORED, PADDING
from rlseg.data.labels.classes import Classes
from rlseg.data.pairs import Pair
from rlseg.data.sample_reader import SampleReader
from rlseg.data.statistics.inspection import inspect_pairs
from rlseg.data.stream import TrainingStream
from rlseg.outputs.image_writers import open_image_writer, read_georeference
from rlseg.runs.migrations.format_2_decoding import Format2Decoder
from rlseg.runs.migrations.sample_readers import restore_reader
from rlseg.segmentation import Segmentation
from rlseg.visualization import drawing
from tests.data.directories import assert_dataset_labels, generate_scene, save_tiff
from tests.helpers import save_image

CLASSES = Classes(["soil", "leaf"], [0, 0x00FF00], [0, 255], [])
READER = SampleReader(CLASSES, PixelFormat())
IMAGE, LABELS = generate_scene(0)
VALID_MASK = np.indices(LABELS.shape)[0] >= 8
TRANSFORM = [[0.5, 0, 1000], [0, -0.5, 2000]]
WORLD_FILE = "0.5\n0\n0\n-0.5\n1000.25\n1999.75\n"
WKT = 'PROJCS["UTM 33N",GEOGCS["WGS 84",AUTHORITY["EPSG","4326"]],AUTHORITY["EPSG","32633"]]'


def make_tags(x=1000, pixel_size=0.5, epsg_code=32633, nodata=None):
    tags = [
        (33550, "d", 3, (pixel_size, pixel_size, 0)),
        (33922, "d", 6, (0, 0, 0, x, 2000, 0)),
        (34735, "H", 12, (1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, epsg_code)),
    ]
    return tags if nodata is None else [*tags, (42113, "s", 0, str(nodata))]


def write_filled(path, image, dtype, fill_value, nodata):
    values = np.where(VALID_MASK[..., None], image.astype(dtype), fill_value)
    values[20, 20, 0] = fill_value  # one band alone does not make a pixel nodata
    save_tiff(path, values, photometric="rgb", extratags=make_tags(nodata=nodata))


def write_alpha(path, image):
    save_tiff(path, np.dstack([image, VALID_MASK * np.uint8(255)]), extratags=make_tags())


def write_validity_page(path, image):
    with tifffile.TiffWriter(path) as writer:
        for step in (1, 2):
            flags = step - 1
            writer.write(image[::step, ::step, 0], subfiletype=flags, metadata=None)
            writer.write(
                VALID_MASK[::step, ::step], subfiletype=flags | 4, photometric=4, metadata=None
            )


def write_result(path, image, georeference=()):
    with open_image_writer(path, path.suffix, georeference) as write:
        write(image)
    return path


@pytest.mark.parametrize(
    "write",
    [
        lambda path, image: write_filled(path, image, np.uint8, 0, 0),
        lambda path, image: write_filled(path, image, np.uint16, 300, 300),
        lambda path, image: write_filled(path, image, np.float32, np.nan, None),
        lambda path, image: write_filled(path, image, np.float32, -3.4028234e38, "-3.40282e+38"),
        write_alpha,
        write_validity_page,
    ],
    ids=["zero", "16 bits", "NaN", "rounded minimum", "alpha", "validity page"],
)
def test_nodata_pixels_have_no_label(tmp_path, write):
    (tmp_path / "images").mkdir()
    expected = {}
    for n in range(4):
        image, labels = generate_scene(n)
        path = tmp_path / f"images/{n}.tif"
        write(path, image)
        save_image(tmp_path / f"masks/{n}.png", np.where(VALID_MASK, labels, 9))
        expected[path] = np.where(VALID_MASK, labels.astype(int), IGNORED)
    reader = assert_dataset_labels(tmp_path, expected).reader
    assert reader.classes.codes == [0, 1]
    assert (reader.pixels.value_range or (0, 255))[1] <= 255
    (page,) = reader.read_pages(path)
    np.testing.assert_array_equal(page.valid_mask, VALID_MASK)
    assert (
        next(restore_reader(dataclasses.replace(reader, version=2)).read_pages(path)).valid_mask
        is None
    )


def test_alpha_is_nodata_only_with_a_georeference(tmp_path):
    path = save_image(tmp_path / "a.png", np.dstack([IMAGE, VALID_MASK * 255]))
    assert READER.read_page(path).valid_mask is None
    (tmp_path / "a.pgw").write_text(WORLD_FILE)
    np.testing.assert_array_equal(READER.read_page(path).valid_mask, VALID_MASK)
    Image.fromarray(IMAGE * VALID_MASK[..., None]).save(path, transparency=(0, 0, 0))
    np.testing.assert_array_equal(READER.read_page(path).valid_mask, VALID_MASK)
    save_image(path, np.zeros((4, 4, 4)))
    assert not READER.read_page(path).valid_mask.any()


def test_an_infrared_band_with_zeros_is_not_nodata(tmp_path):
    bands = np.dstack([IMAGE, IMAGE[..., 0] * VALID_MASK])
    path = save_tiff(tmp_path / "a.tif", bands, extratags=make_tags())
    assert READER.read_page(path).valid_mask is None


@pytest.mark.parametrize(("values", "expected"), [((0, 1), (0, 1)), ((0, 1, 2), (IGNORED, 0, 1))])
def test_a_masks_nodata_value_is_ignored_if_two_classes_remain(tmp_path, values, expected):
    expected_labels = {}
    for n in range(4):
        image, labels = generate_scene(n, len(values))
        expected_labels[save_image(tmp_path / f"images/{n}.png", image)] = np.array(expected)[
            labels
        ]
        save_tiff(tmp_path / f"masks/{n}.tif", labels, extratags=make_tags(nodata=0))
    assert_dataset_labels(tmp_path, expected_labels)


@pytest.mark.parametrize(
    ("step", "grid", "message"),
    [
        (1, {"x": 1000.001}, None),
        (2, {"pixel_size": 1}, None),
        (1, {"x": 1000.5}, "1.0 pixels apart"),
        (2, {}, "24.0 pixels apart"),
        (1, {"epsg_code": 32634}, "EPSG:32634, not EPSG:32633"),
    ],
)
def test_masks_on_a_different_grid_are_rejected(tmp_path, step, grid, message):
    pair = Pair(
        save_tiff(tmp_path / "image.tif", IMAGE, extratags=make_tags()),
        save_tiff(tmp_path / "mask.tif", LABELS[::step, ::step], extratags=make_tags(**grid)),
    )
    assert not inspect_pairs(tmp_path, [pair], Format2Decoder())[1]
    errors = inspect_pairs(tmp_path, [pair], Decoder())[1]
    assert message in errors[pair] if message else not errors


def insert_box(path, box_type, content):
    original = path.read_bytes()
    start = original.index(b"jp2c") - 4
    box = struct.pack(">I", len(content) + 8) + box_type + content
    path.write_bytes(original[:start] + box + original[start:])


def add_geojp2_box(path):
    file = io.BytesIO()
    tifffile.imwrite(file, np.zeros((1, 1), np.uint8), extratags=make_tags())
    insert_box(path, b"uuid", bytes.fromhex("b14bf8bd083d4b43a5ae8cd7d5a6ce03") + file.getvalue())


def add_gmljp2_box(path):
    gml = (
        '<gml:RectifiedGrid dimension="2"><gml:Point srsName="urn:ogc:def:crs:EPSG::32633">'
        "<gml:pos>1000.25 1999.75</gml:pos></gml:Point><gml:offsetVector>0.5 0</gml:offsetVector>"
        "<gml:offsetVector>0 -0.5</gml:offsetVector></gml:RectifiedGrid>"
    )
    insert_box(path, b"asoc", gml.encode())


def add_world_file(path):
    path.with_suffix(".jgw").write_text(WORLD_FILE)
    path.with_suffix(".prj").write_text(WKT)


def add_auxiliary_file(path):
    elements = f"<SRS>{WKT}</SRS><GeoTransform>1000, 0.5, 0, 2000, 0, -0.5</GeoTransform>"
    path.with_name(f"{path.name}.aux.xml").write_text(f"<PAMDataset>{elements}</PAMDataset>")


@pytest.mark.parametrize(
    ("name", "add_georeference"),
    [
        ("a.jp2", add_geojp2_box),
        ("a.jp2", add_gmljp2_box),
        ("a.jpg", add_world_file),
        ("a.png", add_auxiliary_file),
    ],
)
def test_results_keep_the_georeference(tmp_path, name, add_georeference):
    path = save_image(tmp_path / name, IMAGE)
    assert not read_georeference(path)
    add_georeference(path)
    result_path = write_result(tmp_path / "r.tif", Image.fromarray(LABELS), read_georeference(path))
    tags = read_georeference(result_path)
    np.testing.assert_array_equal(get_transform(tags), TRANSFORM)
    assert get_epsg_code(tags) == 32633


def test_results_keep_a_crs_name_that_is_not_ascii(tmp_path):
    name = "Réseau géodésique 北京|".encode()
    tagged_path = save_tiff(
        tmp_path / "a.tif", IMAGE, extratags=[*make_tags(), (34737, "s", 0, name)]
    )
    (tmp_path / "b.wld").write_text(WORLD_FILE)
    (tmp_path / "b.prj").write_bytes(b'PROJCS["%s"]' % name)
    for path in (tagged_path, save_image(tmp_path / "b.png", IMAGE)):
        result = write_result(tmp_path / "r.tif", Image.fromarray(LABELS), read_georeference(path))
        assert name in result.read_bytes()


@pytest.mark.parametrize(
    ("make_mask", "classes", "nodata"),
    [
        (drawing.draw_index_mask, CLASSES, 255),
        (drawing.draw_index_mask, Classes(*[list(range(256))] * 3, []), 65535),
        (drawing.draw_native_mask, CLASSES, 254),
    ],
)
def test_result_masks_mark_nodata_with_an_unused_value(tmp_path, make_mask, classes, nodata):
    mask = make_mask(LABELS, classes, VALID_MASK)
    with tifffile.TiffFile(write_result(tmp_path / "a.tif", mask)) as tiff:
        assert tiff.pages.first.nodata == nodata
        np.testing.assert_array_equal(tiff.asarray() != nodata, VALID_MASK)
    with Image.open(write_result(tmp_path / "a.png", mask)) as image:
        assert image.info["transparency"] == nodata


def test_a_segmentation_marks_nodata():
    ones = np.ones(LABELS.shape, np.float32)
    prediction = SimpleNamespace(
        labels=np.uint8(ones),
        labels_by_step=np.uint8([ones, ones]),
        confidence=ones,
        probabilities=np.dstack([ones * 0, ones]),
        uncertain=ones[None] > 0,
    )
    segmentation = Segmentation(IMAGE, prediction, CLASSES, VALID_MASK)
    expected = np.where(VALID_MASK, 1, 255)
    np.testing.assert_array_equal(segmentation.labels, expected)
    np.testing.assert_array_equal(segmentation.labels_by_step, [expected] * 2)
    np.testing.assert_array_equal(np.isfinite(segmentation.confidence), VALID_MASK)
    np.testing.assert_array_equal(np.isfinite(segmentation.probabilities).any(-1), VALID_MASK)
    np.testing.assert_array_equal(segmentation.uncertain[0], VALID_MASK)
    np.testing.assert_array_equal(np.not_equal(segmentation.overlay(), IMAGE).any(-1), VALID_MASK)
    assert repr(segmentation) == "<Segmentation 48x40: leaf 100%>"


def test_nodata_pixels_of_unlabelled_images_are_padding(tmp_path):
    bands = np.full((8, 8, 3), 100, np.uint8)
    bands[:, :3] = 0
    path = save_tiff(tmp_path / "tile.tif", bands, extratags=[(42113, "s", 0, "0", True)])
    labels = TrainingStream([], READER, unlabelled=[path])._read_source(path)[1]
    np.testing.assert_array_equal(labels, np.where(bands[..., 0] == 0, PADDING, IGNORED))
