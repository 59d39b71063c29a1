"""Reading masks, class tables and images in their common formats."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from rlseg.data.data_source import DataSource
from rlseg.data.image_io.pixels import PixelFormat
from rlseg.data.label_values import IGNORED
from rlseg.data.labels.class_tables import read_class_table
from rlseg.data.labels.classes import Classes
from rlseg.data.sample_reader import SampleReader
from rlseg.utils.errors import UserError
from tests.helpers import CLASS_COLOURS, save_image

THREE_CLASS_LABELS = np.array([[0, 1], [2, 0]]).repeat(4, 0).repeat(6, 1)
BINARY_LABELS = THREE_CLASS_LABELS % 2
READER = SampleReader(Classes(["a", "b"], [0, 1], [0, 1], []), PixelFormat())
RGB_TABLE = "name,r,g,b\nred,200,40,40\ngreen,40,200,40\nblue,40,40,200\n"


def make_image(array, dtype=np.uint8):
    return Image.fromarray(np.asarray(array, dtype))


def make_palette_mask(indices, colours=CLASS_COLOURS):
    mask = make_image(indices)
    mask.putpalette(np.resize(colours, (256, 3)).astype(np.uint8).tobytes())
    return mask


def load_masks(root, *masks, table=None, suffix=".png", **settings):
    for index, mask in enumerate(masks if len(masks) > 1 else masks * 2):
        split = "val" if index == 1 else "train"
        save_image(root / "images" / split / f"{index}.png", np.full((8, 12, 3), index))
        save_image(root / "masks" / split / f"{index}{suffix}", mask)
    for name, text in (table or {}).items():
        (root / name).write_text(text, encoding="utf-8")
    dataset = DataSource(str(root), **settings).load()
    dataset.validate_splits("train", "val")
    return dataset.classes.names, dataset.classes.read_labels(dataset.splits["train"][0].mask)


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (make_image(THREE_CLASS_LABELS), THREE_CLASS_LABELS),
        (make_image(BINARY_LABELS * 255), BINARY_LABELS),
        (make_image(BINARY_LABELS * 65535, np.uint16), BINARY_LABELS),
        (make_image(BINARY_LABELS, bool), BINARY_LABELS),
        (make_image(BINARY_LABELS * 255).convert("RGB"), BINARY_LABELS),
        (make_image(THREE_CLASS_LABELS).convert("RGBA"), THREE_CLASS_LABELS),
        (make_image(THREE_CLASS_LABELS * 100), THREE_CLASS_LABELS),
        (make_image(THREE_CLASS_LABELS * 1000, np.uint16), THREE_CLASS_LABELS),
        (make_palette_mask(THREE_CLASS_LABELS), THREE_CLASS_LABELS),
        (
            make_palette_mask(np.where(THREE_CLASS_LABELS == 2, 255, THREE_CLASS_LABELS)),
            np.where(THREE_CLASS_LABELS == 2, IGNORED, THREE_CLASS_LABELS),
        ),
        (make_image(CLASS_COLOURS[THREE_CLASS_LABELS]), 2 - THREE_CLASS_LABELS),
    ],
)
def test_masks_without_a_table(tmp_path, mask, expected):
    names, labels = load_masks(tmp_path, mask)
    np.testing.assert_array_equal(labels, expected)
    assert len(names) == expected.max() + 1


@pytest.mark.parametrize(
    ("mask", "table"),
    [
        (make_image(THREE_CLASS_LABELS), {"classes.txt": "red\ngreen\nblue\n"}),
        (make_image(THREE_CLASS_LABELS), {"class_names.txt": "__ignore__\nred\ngreen\nblue"}),
        (make_image(THREE_CLASS_LABELS + 1), {"classes.txt": "1 red\n2 green\n3 blue"}),
        (make_image(THREE_CLASS_LABELS), {"class_dict.csv": RGB_TABLE}),
        (make_image(CLASS_COLOURS[THREE_CLASS_LABELS]), {"class_dict.csv": RGB_TABLE}),
        (
            make_palette_mask(2 - THREE_CLASS_LABELS, CLASS_COLOURS[::-1]),
            {"class_dict.csv": RGB_TABLE},
        ),
        (
            make_image(CLASS_COLOURS[THREE_CLASS_LABELS]),
            {"labelmap.txt": "# label:color\nred:200,40,40::\ngreen:40,200,40::\nblue:40,40,200::"},
        ),
        (
            make_image(np.array([0, 7, 255])[THREE_CLASS_LABELS]),
            {"_classes.csv": "Pixel Value, Class\n0, red\n7, green\n255, blue"},
        ),
    ],
)
def test_masks_with_a_table(tmp_path, mask, table):
    names, labels = load_masks(tmp_path, mask, table=table)
    assert names == ["red", "green", "blue"]
    np.testing.assert_array_equal(labels, THREE_CLASS_LABELS)


def test_two_names_match_masks_of_0_and_255(tmp_path):
    names, labels = load_masks(
        tmp_path, make_image(BINARY_LABELS * 255), table={"classes.txt": "road\ncrack"}
    )
    assert names == ["road", "crack"]
    np.testing.assert_array_equal(labels, BINARY_LABELS)


def test_a_class_can_be_ignored_by_name(tmp_path):
    names, labels = load_masks(
        tmp_path,
        make_image(CLASS_COLOURS[THREE_CLASS_LABELS]),
        table={"classes.csv": RGB_TABLE},
        ignore=["red"],
    )
    assert names == ["green", "blue"]
    np.testing.assert_array_equal(labels, THREE_CLASS_LABELS - 1)


def make_noisy_mask():
    colours = CLASS_COLOURS[THREE_CLASS_LABELS]
    colours[0, :3] = 1, 2, 3
    return make_image(colours)


@pytest.mark.parametrize(
    ("masks", "options", "message"),
    [
        (
            [make_image(THREE_CLASS_LABELS)],
            {"table": {"classes.txt": "a\nb"}},
            r"0\.png holds 2 \(24 pixels\); allowed are 0-1",
        ),
        (
            [make_noisy_mask()],
            {"table": {"classes.csv": RGB_TABLE}},
            r"0\.png holds \(1, 2, 3\) \(3 pixels\)",
        ),
        ([make_noisy_mask()], {}, r"\(1, 2, 3\): 3 pixels in .*0\.png"),
        (
            [make_image(THREE_CLASS_LABELS * 120)],
            {"suffix": ".jpg"},
            r"0\.jpg is a JPEG.* into \d+ values",
        ),
        (
            [make_image(THREE_CLASS_LABELS), make_image(THREE_CLASS_LABELS[:4])],
            {},
            r"1\.png is 12x8, but its mask .*1\.png is 12x4",
        ),
        (
            [make_image(BINARY_LABELS), make_image(BINARY_LABELS * 255)],
            {},
            r"with 1 and others with 255.*DataSource\.ignore",
        ),
        (
            [
                make_palette_mask(THREE_CLASS_LABELS),
                make_palette_mask(THREE_CLASS_LABELS, CLASS_COLOURS[::-1]),
            ],
            {},
            r"DataSource\.encoding",
        ),
        (
            [make_image(CLASS_COLOURS[THREE_CLASS_LABELS])],
            {"table": {"classes.txt": "a\nb\nc"}},
            r"DataSource\.table",
        ),
        ([make_image(BINARY_LABELS * 0)], {}, "fewer than two classes"),
        (
            [make_image(THREE_CLASS_LABELS)],
            {"table": {"classes.txt": "a\n" * 1025}},
            "1 to 1024 classes",
        ),
    ],
)
def test_invalid_or_ambiguous_masks_are_reported(tmp_path, masks, options, message):
    with pytest.raises(UserError, match=message):
        load_masks(tmp_path, *masks, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "name,r,g,b\r\ncafé,1,2,3\r\nsky,4,5,6\r\n",
        "sep=;\nName;R;G;B\ncafé;1;2;3\n;;;\nsky;4,0;5;6\n",
        'My classes,,,\n\n"Class name","Red","Green","Blue"\n"café", 1, 2, 3\nsky ,4.0,5,6',
        "b\tg\tr\tname\n3\t2\t1\tcafé\n6\t5\t4\tsky",
        "café,1,2,3\nsky,4,5,6",
    ],
)
def test_spreadsheet_table_variants_are_parsed(tmp_path, text, encoding):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    assert read_class_table(tmp_path / "t.csv") == [("café", 0, 0x010203), ("sky", 1, 0x040506)]


@pytest.mark.parametrize(
    ("data", "message"),
    [("name\ncafé".encode("cp1252"), "Save it as UTF-8"), (b"name,r,g,b\nsky,1,2,300", "line 2")],
)
def test_invalid_tables_report_the_cause(tmp_path, data, message):
    (tmp_path / "t.csv").write_bytes(data)
    with pytest.raises(UserError, match=message):
        read_class_table(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("image", "name", "expected"),
    [
        (Image.new("L", (4, 4), 90), "grey.jpg", (90, 90, 90)),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "cmyk.jpg", (0, 255, 255)),
        (Image.new("RGBA", (4, 4), (0, 0, 200, 128)), "rgba.png", (127, 127, 227)),
        (make_image(np.full((4, 4), 90 * 257), np.uint16), "deep.png", (90, 90, 90)),
        (make_palette_mask(np.ones((4, 4))), "palette.png", (40, 200, 40)),
    ],
)
def test_colour_modes_are_converted_to_rgb(tmp_path, image, name, expected):
    np.testing.assert_allclose(
        READER.read_image(save_image(tmp_path / name, image))[0, 0], expected, atol=2
    )


@pytest.mark.parametrize("rotation_count", [0, -1])
def test_exif_rotation_is_applied_if_the_mask_matches(tmp_path, rotation_count):
    exif = Image.Exif()
    exif[274] = 6  # displayed rotated clockwise
    for split in ("train", "val"):
        save_image(
            tmp_path / "images" / split / "a.jpg",
            CLASS_COLOURS[THREE_CLASS_LABELS],
            exif=exif,
            quality=100,
            subsampling=0,
        )
        save_image(
            tmp_path / "masks" / split / "a.png", np.rot90(THREE_CLASS_LABELS, rotation_count)
        )
    dataset = DataSource(str(tmp_path)).load()
    dataset.validate_splits("train")
    image, labels = dataset.reader.read_pair(dataset.splits["train"][0])
    np.testing.assert_array_equal(np.asarray(image).argmax(-1), labels)


@pytest.mark.parametrize("size", [13_000, 100_000])
def test_oversized_image_is_rejected_from_its_header(tmp_path, size):
    data = bytearray(save_image(tmp_path / "a.png", np.zeros((1, 1))).read_bytes())
    data[16:24] = struct.pack(">II", size, size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "a.png").write_bytes(data)
    with pytest.raises(UserError, match="more than 160,000,000 pixels"):
        READER.read_image(tmp_path / "a.png")
