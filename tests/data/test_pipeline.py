"""Augmentation, the training stream and the tf.data pipelines."""

import shutil

import numpy as np
import pytest
from PIL import Image

from rlseg.data.augmentation import Augmentation
from rlseg.data.data_source import DataSource
from rlseg.data.label_values import PADDING
from rlseg.data.pipeline import build_training_dataset, iterate_full_images
from rlseg.data.stream import TrainingStream
from rlseg.utils.errors import UserError
from tests.helpers import CLASS_COLOURS


def create_stream(root, **options):
    dataset = DataSource(str(root)).load()
    return TrainingStream(
        dataset.splits["train"], dataset.reader, augmentation=Augmentation(24), **options
    )


def read_batches(stream, count, *arguments):
    batches = list(build_training_dataset(stream, *arguments).take(count))
    return [np.concatenate([batch[field] for batch in batches]) for field in range(4)]


@pytest.mark.parametrize("seed", range(12))
def test_augmentation_keeps_image_and_labels_aligned(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 3, (4, 6)).repeat(12, 0).repeat(10, 1).astype(np.int16)
    image = Image.fromarray(CLASS_COLOURS[labels].astype(np.uint8))
    crop, crop_labels = Augmentation((40, 70), saturation=0.1)(image, labels, rng)
    valid_mask = crop_labels != PADDING
    assert crop.shape == (40, 70, 3)
    assert (crop.argmax(-1) == crop_labels)[valid_mask].mean() > 0.95
    assert (crop[~valid_mask] == (124, 116, 104)).all()


def test_an_example_depends_only_on_its_position_and_seed(data):
    reference = read_batches(create_stream(data, batch_size=4), 4, 0, 1)
    resumed = read_batches(create_stream(data, batch_size=1), 8, 8, 8)
    second_worker = read_batches(create_stream(data, batch_size=2), 4, 0, 4, 2, 1)
    for expected, resumed_values, shard in zip(reference, resumed, second_worker, strict=True):
        np.testing.assert_array_equal(resumed_values, expected[8:])
        np.testing.assert_array_equal(shard, expected[[4, 5, 6, 7, 12, 13, 14, 15]])
    assert not np.array_equal(
        read_batches(create_stream(data, batch_size=4, seed=1), 4, 0, 1)[0], reference[0]
    )


def test_reused_views_repeat_exactly_and_come_from_the_pool(data):
    images, _, keys, views = read_batches(
        create_stream(data, batch_size=8, reuse=4, pool=3), 10, 0, 1
    )
    assert set(views) == set(range(20))
    assert set(np.arange(80) // 4 - views) == {0, 1, 2}
    assert len(set(keys)) == 80
    np.testing.assert_array_equal(images, images[views * 4])


def test_an_epoch_contains_each_image_once_unless_rare_classes_are_oversampled():
    class_presence = np.stack([np.ones(100, bool), np.arange(100) == 7], 1)
    uniform, oversampled = (
        TrainingStream([None] * 100, None, class_presence, rare_share=s) for s in (0, 0.25)
    )
    assert sorted(uniform._get_epoch_order(3)) == list(range(100))
    assert (oversampled._get_epoch_order(3) == 7).sum() in (4, 5)


def test_unreadable_files_are_skipped_up_to_the_limit(data, tmp_path, caplog):
    stream = create_stream(shutil.copytree(data, tmp_path / "data"), batch_size=12)
    stream.sources[0].image.write_bytes(b"broken")
    labels = read_batches(stream, 3, 0, 1)[1]
    stream.check_unreadable_count()
    assert (labels == PADDING).all((1, 2)).sum() == 3
    assert stream.sources[0].image.name in caplog.text
    assert caplog.text.count("Skipping") == 1
    stream.sources[1].mask.unlink()
    read_batches(stream, 1, 0, 1)
    with pytest.raises(UserError, match="2 training pairs have become unreadable"):
        stream.check_unreadable_count()
    with pytest.raises(UserError, match=stream.sources[0].image.name):
        list(iterate_full_images(stream.sources, stream.reader))
