"""Prefetching, batching and caching of frozen features."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

from rlseg.data.pipeline import Batch
from rlseg.training.devices import Devices
from rlseg.training.feature_cache import FeatureCache, prefetch_features


def generate_batches(views):
    for view_ids in itertools.cycle(views):
        images = tf.constant(np.multiply.outer(view_ids, np.ones((2, 2, 3))), tf.uint8)
        yield Batch(images, 0, 0, tf.constant(view_ids, tf.int64))


@pytest.mark.parametrize(("capacity", "device_gigabytes"), [(0, 1), (5, 0), (99, 1)])
def test_features_match_their_views_at_any_cache_capacity(capacity, device_gigabytes):
    views = np.random.default_rng(0).integers(0, 40, (30, 3))
    cache = FeatureCache(
        "encoded", lambda x: [2 * x, x[:, 0]], Devices(), False, capacity, 1, device_gigabytes
    )
    for view_ids, batch in zip(
        views, prefetch_features(generate_batches(views), [cache], 1), strict=False
    ):
        assert batch.views.numpy().tolist() == view_ids.tolist()
        np.testing.assert_array_equal(batch.encoded[0], 2 * batch.images)
        np.testing.assert_array_equal(batch.encoded[1], batch.images[:, 0])
    assert len(cache.entries) <= capacity + 24


def test_new_views_are_encoded_once_in_full_batches():
    call_count = tf.Variable(0)

    def network(images):
        call_count.assign_add(1)
        return [images]

    cache = FeatureCache("encoded", network, Devices(), False, 99)
    group = list(itertools.islice(generate_batches([[n, 0, n // 2] for n in range(8)]), 8))
    cache.attach_features(group)
    cache.attach_features(group)
    assert int(call_count) == 2


def test_features_do_not_depend_on_other_views_in_the_batch():
    def network(images):
        return [images + tf.cast(tf.range(4), tf.uint8)[:, None, None, None]]

    def compute_view_6_features(views):
        (batch,) = FeatureCache("encoded", network, Devices(), False, 9).attach_features(
            [next(generate_batches([views]))]
        )
        return batch.encoded[0][views.index(6)]

    np.testing.assert_array_equal(
        compute_view_6_features([4, 5, 6, 7]), compute_view_6_features([6, 2])
    )
