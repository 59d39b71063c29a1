"""High-bit-depth, multi-band, multi-page and rotated images."""

import imagecodecs
import msgspec
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
import tf2onnx
from PIL import Image

from rlseg.data.image_io import tiffs
from rlseg.data.image_io.images import list_images
from rlseg.data.image_io.limits import MAX_SLICES
from rlseg.data.sample_reader import SampleReader
from rlseg.exporters.serving_input import convert_to_rgb, get_input_spec
from rlseg.utils.errors import UserError
from tests.data.directories import generate_scene, load_dataset, save_tiff, write_scenes
from tests.helpers import ROOT, save_image


def write_tiffs(root, convert, **options):
    for n in range(4):
        image, labels = generate_scene(n)
        save_tiff(root / f"images/{n}.tif", convert(image), **options)
        save_image(root / f"masks/{n}.png", labels)
    return root / "images/0.tif"


@pytest.mark.parametrize(
    "convert",
    [
        lambda image: image.astype(np.uint16),
        lambda image: image.astype(np.uint16) * 16,
        lambda image: image.astype(np.uint16) * 257,
        lambda image: image / 255,
    ],
)
def test_decoding_is_independent_of_bit_depth(tmp_path, convert):
    path = write_tiffs(tmp_path, convert, photometric="rgb")
    restored_reader = msgspec.json.decode(
        msgspec.json.encode(load_dataset(tmp_path).reader), type=SampleReader
    )
    for image in (path, convert(generate_scene(0)[0])):
        np.testing.assert_array_equal(restored_reader.read_image(image), generate_scene(0)[0])
    # The range is the training data's, so a dark image stays dark.
    np.testing.assert_array_equal(
        restored_reader.read_image(convert(generate_scene(0)[0] // 8)), generate_scene(0)[0] // 8
    )


def test_sixteen_bit_colour_png_keeps_its_low_bits(tmp_path):
    for image in write_scenes(tmp_path, range(4)):
        image.write_bytes(imagecodecs.png_encode(np.asarray(Image.open(image), np.uint16)))
    np.testing.assert_array_equal(
        load_dataset(tmp_path).reader.read_image(image), generate_scene(3)[0]
    )


@pytest.mark.parametrize("nodata", [np.nan, -9999, -3.4e38])
def test_value_range_excludes_nodata_and_hot_pixels(tmp_path, nodata):
    def convert(image):
        values = image[..., 0].astype(np.float32) / 10 - 20
        values[:6] = nodata
        values[20, 20] = 60000
        return values

    path = write_tiffs(tmp_path, convert)
    actual = load_dataset(tmp_path).reader.read_image(path)[..., 0]
    assert not actual[:6].any()
    assert actual[6:].std() > 30
    assert np.corrcoef(actual[21:].ravel(), generate_scene(0)[0][21:, :, 0].ravel())[0, 1] > 0.99


def test_fourth_band_is_data_unless_mostly_opaque_or_transparent(tmp_path):
    image = generate_scene(0)[0]
    path = write_tiffs(tmp_path / "infrared", lambda x: np.dstack([x, x[..., 0] // 2]))
    dataset = load_dataset(tmp_path / "infrared")
    assert "Of 4 bands, 1, 2, 3 are used" in dataset.description
    np.testing.assert_array_equal(dataset.reader.read_image(path), image)
    reader = load_dataset(tmp_path / "infrared", bands=(4, 1, 2)).reader
    np.testing.assert_array_equal(
        reader.read_image(path), np.dstack([image[..., 0] // 2, image[..., :2]])
    )
    with pytest.raises(UserError, match="asks for band 4"):
        reader.read_image(image)
    alpha = generate_scene(0)[1] * np.uint8(255)
    path = write_tiffs(tmp_path / "alpha", lambda x: np.dstack([x, alpha]))
    actual = load_dataset(tmp_path / "alpha").reader.read_image(path)
    np.testing.assert_array_equal(actual, np.where(alpha[..., None], image, 255))


@pytest.mark.parametrize(
    ("convert", "options"),
    [
        (lambda x: np.dstack([x, x]), {}),
        (lambda x: np.dstack([x, x]).transpose(2, 0, 1), {"planarconfig": "separate"}),
        (lambda x: x.transpose(2, 0, 1), {"imagej": True, "metadata": {"axes": "CYX"}}),
        (lambda x: np.rot90(x), {"extratags": [(274, "H", 1, 6)], "compression": "lzw"}),
    ],
)
def test_decoding_is_independent_of_band_layout(tmp_path, convert, options):
    path = write_tiffs(tmp_path, convert, **options)
    np.testing.assert_array_equal(
        list(load_dataset(tmp_path).reader.read_rgb_pages(path)), [generate_scene(0)[0]]
    )


def test_each_slice_is_an_example_and_a_stack_stays_in_one_split(tmp_path):
    for n in range(3):
        images, labels = map(
            np.array, zip(*map(generate_scene, range(5 * n, 5 * n + 5)), strict=True)
        )
        save_tiff(tmp_path / f"images/{n}.tif", images)
        save_tiff(tmp_path / f"masks/{n}.tif", labels)
    dataset = load_dataset(tmp_path)
    assert [len(dataset.splits[split]) for split in ("train", "val")] == [10, 5]
    assert len({pair.image for pair in dataset.splits["val"]}) == 1
    assert len({pair.name for pair in dataset.stats}) == 15
    for pair in dataset.stats:
        expected = generate_scene(5 * int(pair.image.stem) + pair.page)
        for actual, expected_array in zip(dataset.reader.read_pair(pair), expected, strict=True):
            np.testing.assert_array_equal(actual, expected_array)
    np.testing.assert_array_equal(
        list(dataset.reader.read_rgb_pages(tmp_path / "images/2.tif")), images
    )
    save_tiff(tmp_path / "masks/2.tif", labels[0])
    with pytest.raises(UserError, match="has 5 slices, but its labels"):
        load_dataset(tmp_path)


def test_stack_over_the_slice_limit_is_rejected(tmp_path):
    path = save_tiff(tmp_path / "long.tif", np.zeros((MAX_SLICES + 1, 1, 5), np.uint8))
    with pytest.raises(UserError, match="over 10,000 pages"):
        tiffs.read_stack(path)


@pytest.mark.parametrize("bands", [None, (4, 2, 1)])
def test_export_scales_and_selects_bands_like_predict(tmp_path, bands):
    def convert(image):
        values = np.dstack([image, image[::-1]]).astype(np.float32) * 7 - 300
        values[0, 0] = np.nan
        return values

    write_tiffs(tmp_path, convert)
    reader = load_dataset(tmp_path, bands=bands).reader
    image = convert(generate_scene(9)[0]) * 1.2
    function = tf.function(lambda images: convert_to_rgb(reader, images), autograph=False)
    model = tf2onnx.convert.from_function(function, [get_input_spec(reader)], opset=17)[0]
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for input_image in (image, image[..., :1]):
        for actual in (
            function(input_image[None]),
            session.run(None, {"images": input_image[None]})[0],
        ):
            np.testing.assert_array_equal(actual[0], reader.read_image(input_image))


@pytest.mark.parametrize("masks_follow", [True, False])
def test_exif_handling_of_180_degree_rotations_is_inferred_from_other_images(
    tmp_path, masks_follow
):
    for n, (orientation, rotation_count) in enumerate([(6, -1), (3, 2), (1, 0)]):
        exif = Image.Exif()
        labels = generate_scene(n)[1]
        exif[274] = orientation
        save_image(tmp_path / f"images/{n}.png", labels * 200, exif=exif)
        save_image(tmp_path / f"masks/{n}.png", np.rot90(labels, rotation_count * masks_follow))
    dataset = load_dataset(tmp_path)
    for image, labels in map(dataset.reader.read_pair, dataset.stats):
        np.testing.assert_array_equal(np.asarray(image)[..., 0] // 200, labels)


def test_avif_and_heic_are_read_and_unsupported_formats_are_reported(tmp_path):
    write_scenes(tmp_path / "data", range(2))
    reader = load_dataset(tmp_path / "data").reader
    expected = np.full((16, 16, 3), (200, 90, 30))
    save_image(tmp_path / "new/a.avif", expected)
    (tmp_path / "new/b.HEIC").write_bytes((ROOT / "tests/fixtures/orange.heic").read_bytes())
    (tmp_path / "new/c.dcm").write_bytes(b"DICM")
    *readable, unsupported = list_images(tmp_path / "new")
    np.testing.assert_allclose(list(map(reader.read_image, readable)), [expected] * 2, atol=4)
    with pytest.raises(UserError, match="convert it to PNG or TIFF"):
        reader.read_image(unsupported)
