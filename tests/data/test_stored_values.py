"""Files decode to their stored values, and runs of formats 1 and 2 keep their previous decoding."""

import dataclasses
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from rlseg.data.decoding import Decoder
from rlseg.data.image_io.images import count_slices, decode_image
from rlseg.data.label_values import IGNORED
from rlseg.data.labels.masks import read_mask
from rlseg.data.pairs import Pair
from rlseg.data.statistics.inspection import inspect_pairs
from rlseg.runs.migrations.format_2_decoding import Format2Decoder
from rlseg.runs.migrations.sample_readers import restore_reader
from rlseg.utils.errors import UserError
from tests.data.directories import (
    assert_dataset_labels,
    generate_scene,
    load_dataset,
    save_tiff,
    write_scenes,
)
from tests.helpers import save_image

LABELS = generate_scene(0, 3)[1]
UINT16_VALUES = np.random.default_rng(0).integers(0, 4096, (40, 48, 5), np.uint16)


def pack_rows(values, bit_count):
    bits = np.unpackbits(values[..., None], axis=-1)[..., -bit_count:]
    return np.packbits(bits.reshape(len(values), -1), axis=-1)


def write_low_bit_png(path, values, bit_count):
    header = struct.pack(">2I5B", *values.shape[::-1], bit_count, 0, 0, 0, 0)
    rows = np.pad(pack_rows(values, bit_count), ((0, 0), (1, 0)))
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def write_low_bit_tiff(path, values, bit_count):
    packed = pack_rows(values, bit_count)
    tifffile.imwrite(path, packed, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        tiff.pages.first.tags["BitsPerSample"].overwrite(bit_count)
        tiff.pages.first.tags["ImageWidth"].overwrite(values.shape[1])


def write_low_bit_pgm(path, values, bit_count):
    path.write_bytes(b"P5 %d %d %d\n" % (*values.shape[::-1], 2**bit_count - 1) + values.tobytes())


def write_ome_file(path, plane, planes_xml, sizes):
    xml = (
        f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="{path.name}">'
        '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint16" '
        f'SizeX="48" SizeY="40" SizeT="1" {sizes}>{planes_xml}</Pixels></Image></OME>'
    )
    tifffile.imwrite(path, plane, description=xml, metadata=None)


def write_ome_files(directory, axis):
    paths = [directory / f"{index}.ome.tif" for index in range(3)]
    planes_xml = "".join(
        f'<TiffData First{axis}="{index}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{path.name}">{path.name}</UUID></TiffData>'
        for index, path in enumerate(paths)
    )
    sizes = 'SizeC="3" SizeZ="1"' if axis == "C" else 'SizeC="1" SizeZ="3"'
    for index, path in enumerate(paths):
        write_ome_file(path, UINT16_VALUES[..., index], planes_xml, sizes)
    return paths


@pytest.mark.parametrize("bit_count", [2, 4])
@pytest.mark.parametrize("write", [write_low_bit_png, write_low_bit_tiff, write_low_bit_pgm])
def test_low_bit_masks_are_not_stretched(tmp_path, write, bit_count):
    path = tmp_path / "mask"
    write(path, LABELS, bit_count)
    stretched = LABELS * (255 // (2**bit_count - 1))
    np.testing.assert_array_equal(read_mask(path), LABELS)
    np.testing.assert_array_equal(decode_image(path), stretched)
    np.testing.assert_array_equal(Format2Decoder().read_mask(path), stretched)


@pytest.mark.parametrize("pattern", ["masks/{n}.tif", "masks/leaf/{n}.tif"])
def test_boolean_tiff_masks_are_inverted_only_for_version_2(tmp_path, pattern):
    expected = {}
    for n in range(4):
        image, labels = generate_scene(n)
        expected[save_image(tmp_path / f"images/{n}.png", image)] = labels
        save_tiff(tmp_path / pattern.format(n=n), labels > 0)
        if "leaf" in pattern:
            stone = np.zeros_like(labels)
            stone[:6, 30 + n :] = 255
            save_tiff(tmp_path / f"masks/stone/{n}.tif", stone)
            labels[stone > 0] = 2
    dataset = assert_dataset_labels(tmp_path, expected)
    pair = dataset.splits["train"][0]
    labels = expected[pair.image]
    version_2_labels = restore_reader(dataclasses.replace(dataset.reader, version=2)).read_labels(
        pair
    )
    np.testing.assert_array_equal(version_2_labels, np.array([1, 0, 2])[labels])
    counts = inspect_pairs(tmp_path, [pair], Format2Decoder())[0][pair][pair].mask.counts
    assert counts[0].pixel_count == np.count_nonzero(labels == 1)


def test_min_is_white_masks_keep_their_values(tmp_path):
    path = save_tiff(tmp_path / "mask.tif", LABELS, photometric="miniswhite")
    np.testing.assert_array_equal(read_mask(path), LABELS)


def test_16_bit_masks_with_a_transparent_value_keep_their_values(tmp_path):
    values = LABELS * np.uint16(150)
    Image.fromarray(values).save(tmp_path / "mask.png", transparency=0)
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.png"), values)


def test_16_bit_indices_in_three_equal_bands_keep_their_values(tmp_path):
    values = LABELS * np.uint16(150)
    path = save_tiff(tmp_path / "mask.tif", np.dstack([values] * 3), photometric="rgb")
    np.testing.assert_array_equal(read_mask(path), values)


@pytest.mark.parametrize("band_count", [1, 3, 4, 5])
def test_16_bit_jpeg_2000_keeps_its_low_byte(tmp_path, band_count):
    values = UINT16_VALUES[..., :band_count].copy()
    path = tmp_path / "image.jp2"
    path.write_bytes(imagecodecs.jpeg2k_encode(values, level=0, planar=False))
    np.testing.assert_array_equal(decode_image(path), values)


@pytest.mark.parametrize("max_value", [4095, 65535])
@pytest.mark.parametrize("magic", [b"P3", b"P6"])
def test_16_bit_ppm_keeps_its_low_byte(tmp_path, magic, max_value):
    values = UINT16_VALUES[..., :3]
    text = " ".join(map(str, values.ravel())).encode()
    content = text if magic == b"P3" else values.astype(">u2").tobytes()
    path = tmp_path / "image.ppm"
    path.write_bytes(b"%s\n# comment\n48 40\n%d\n%s" % (magic, max_value, content))
    np.testing.assert_array_equal(decode_image(path), values)
    assert Format2Decoder().decode_image(path, None).mode == "RGB"


def test_multi_file_ome_channels_come_from_their_own_files(tmp_path):
    paths = write_ome_files(tmp_path, "C")
    for path in paths:
        np.testing.assert_array_equal(decode_image(path), UINT16_VALUES[..., :3])
    version_2_bands = Format2Decoder().decode_image(paths[0], None)
    np.testing.assert_array_equal(version_2_bands, UINT16_VALUES[..., [0, 0, 0]])


def test_multi_file_ome_with_a_missing_channel_is_rejected(tmp_path):
    paths = write_ome_files(tmp_path, "C")
    paths[2].unlink()
    with pytest.raises(UserError, match="channels that are missing"):
        decode_image(paths[0])


def test_multi_file_ome_slices_are_read_once(tmp_path):
    for index, path in enumerate(write_ome_files(tmp_path, "Z")):
        assert count_slices(path) == 1
        np.testing.assert_array_equal(decode_image(path)[..., 0], UINT16_VALUES[..., index])


@pytest.mark.parametrize("table", ["", "\n".join(f"part{index}" for index in range(300))], ids=bool)
def test_255_is_a_class_in_16_bit_masks(tmp_path, table):
    values = np.resize(np.arange(300), (20, 24)).repeat(2, 0).repeat(2, 1)
    expected = write_scenes(tmp_path, range(4))
    for n, path in enumerate(expected):
        expected[path] = np.roll(values, 2 * n, 1)
        save_image(tmp_path / f"masks/{n}.png", expected[path], np.uint16)
    if table:
        (tmp_path / "classes.txt").write_text(table)
    assert len(assert_dataset_labels(tmp_path, expected).classes) == 300


@pytest.mark.parametrize(
    ("values", "noise", "table"),
    [
        ((0, 255), 77, ""),
        ((0, 1, 2), 9, ""),
        ((0, 128, 255), 60, "sky\ncar\nroad"),
        ((0, 1, 2), 3, "sky\ncar\nroad"),
        (((0, 0, 0), (0, 200, 0), (200, 0, 0)), (90, 90, 0), ""),
    ],
)
def test_negligible_off_level_pixels_are_ignored(tmp_path, values, noise, table):
    expected = write_scenes(tmp_path, range(6), values=values)
    labels = generate_scene(0, len(values))[1].astype(int)
    labels[0, [5, 9]] = IGNORED
    save_image(tmp_path / "masks/0.png", np.array([*values, noise])[labels])
    if table:
        (tmp_path / "classes.txt").write_text(table)
    dataset = assert_dataset_labels(tmp_path, expected | {tmp_path / "images/0.png": labels})
    assert len(dataset.classes) == len(values)


def test_unknown_value_is_rejected_unless_negligible(tmp_path):
    write_scenes(tmp_path, range(4))
    classes = load_dataset(tmp_path).classes
    values = np.zeros((40, 48))
    values[0, :2] = 7
    np.testing.assert_array_equal(
        classes.read_labels(save_image(tmp_path / "a.png", values)), values / -7
    )
    values[0] = 7
    with pytest.raises(UserError, match="holds values other than"):
        classes.read_labels(save_image(tmp_path / "a.png", values))


def test_small_off_level_area_in_smoothed_masks_is_not_a_class(tmp_path):
    for n in range(4):
        mask = np.zeros((200, 240), np.uint8)
        mask[20:180, 20:200] = 255
        mask[19, 20:200] = np.arange(40, 220)
        mask[2:7, 2:7] = 100 if n == 0 else 0
        save_image(
            tmp_path / f"images/{n}.png", Image.fromarray(generate_scene(n)[0]).resize((240, 200))
        )
        save_image(tmp_path / f"masks/{n}.png", mask)
    assert load_dataset(tmp_path).classes.names == ["background", "foreground"]


@pytest.mark.parametrize(("image_factor", "mask_factor"), [(2, 1), (1, 3), (3, 2)])
def test_rescaled_masks_are_resized(tmp_path, image_factor, mask_factor):
    expected = {}
    for n in range(4):
        image, labels = generate_scene(n, 3)
        path = save_image(
            tmp_path / f"images/{n}.png", image.repeat(image_factor, 0).repeat(image_factor, 1)
        )
        expected[path] = labels.repeat(image_factor, 0).repeat(image_factor, 1)
        save_image(
            tmp_path / f"masks/{n}.png", labels.repeat(mask_factor, 0).repeat(mask_factor, 1)
        )
    assert_dataset_labels(tmp_path, expected)


@pytest.mark.parametrize(
    ("mask_shape", "is_valid"), [((20, 23), True), ((40, 47), False), ((47, 41), False)]
)
def test_only_rounding_may_change_the_aspect_ratio(tmp_path, mask_shape, is_valid):
    image_path = save_image(tmp_path / "image.png", np.zeros((41, 47)))
    pair = Pair(image_path, save_image(tmp_path / "mask.png", np.zeros(mask_shape)))
    assert (pair in inspect_pairs(tmp_path, [pair], Decoder())[0]) == is_valid


@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite"])
@pytest.mark.parametrize("options", [{}, {"bigtiff": True, "byteorder": ">"}])
def test_reading_a_slice_reads_no_other_page(tmp_path, monkeypatch, photometric, options):
    # Pillow, which decodes min-is-white images, reads no big-endian BigTIFF.
    if options and photometric == "miniswhite":
        options = {"bigtiff": True, "compression": "zlib"}
    stack = np.arange(200, dtype=np.uint8).repeat(20 * 20).reshape(200, 20, 20)
    path = save_tiff(tmp_path / "stack.tif", stack, photometric=photometric, **options)
    assert count_slices(path) == 200
    unpack_counts = []
    unpack = struct.unpack

    def count_unpack(*arguments):
        unpack_counts[-1] += 1
        return unpack(*arguments)

    # Both decoders call struct.unpack for each page that they pass.
    monkeypatch.setattr(struct, "unpack", count_unpack)
    for index in (1, 199):
        unpack_counts.append(0)
        expected = index if photometric == "minisblack" else 255 - index
        assert np.unique(decode_image(path, index)).tolist() == [expected]
    assert 0 < unpack_counts[1] <= unpack_counts[0] < 200


def test_oversized_float_tiff_is_rejected_from_its_header(tmp_path):
    path = save_tiff(tmp_path / "huge.tif", np.zeros((1, 1), np.float32), metadata=None)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for name in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            tiff.pages.first.tags[name].overwrite(20_000)
    with pytest.raises(UserError, match="more than 160,000,000 pixels"):
        decode_image(path)
