"""Thread safety of gin's bindings, and of eager operations on logical devices."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import gin
import numpy as np
import pytest
import tensorflow as tf

import rlseg
from rlseg.data.pipeline import Batch
from rlseg.evaluation import evaluator
from rlseg.inference import concurrency
from rlseg.methods.uncertainty import low_confidence
from rlseg.training.feature_cache import FeatureCache, prefetch_features
from rlseg.training.trainer import Trainer
from tests.helpers import ROOT, TINY_BINDINGS

TIMEOUT = 120
PAPER_RUN = ROOT / "tests/fixtures/format_1/paper"
FAST_RUN = ROOT / "tests/fixtures/format_1/fast"


@gin.configurable
def wait_at_barrier(value=None, barrier=None):
    barrier.wait(TIMEOUT)
    return value


@gin.configurable
def record_bound_value(probabilities, value="default", values=None):
    values.append(value)
    return low_confidence(probabilities)


BARRIER = threading.Barrier(2)
RECORDED_VALUES = []
gin.constant("test_threads.BARRIER", BARRIER)
gin.constant("test_threads.RECORDED_VALUES", RECORDED_VALUES)


def test_concurrent_loads_keep_their_own_bindings():
    def load_inference_config(window):
        # Both threads have bound their settings before either reads `Protocol.window`.
        bindings = [
            "Model.seed=@wait_at_barrier()",
            "wait_at_barrier.value=0",
            "wait_at_barrier.barrier=%test_threads.BARRIER",
            f"Protocol.window={window}",
        ]
        return rlseg.load(PAPER_RUN, gin_params=bindings).inference_config

    gin.bind_parameter("%CALLER_MACRO", 1)
    gin.finalize()
    with ThreadPoolExecutor(2) as executor:
        assert [config.window for config in executor.map(load_inference_config, (32, 64))] == [
            32,
            64,
        ]
    assert gin.config_is_locked()
    assert gin.query_parameter("%CALLER_MACRO") == 1


def test_load_during_fit_neither_blocks_nor_shares_bindings(data, tmp_path, monkeypatch):
    def load_and_predict():
        bindings = [
            "Model.policy_head=@FixedRule",
            "FixedRule.score=@record_bound_value",
            "record_bound_value.value='load'",
            "record_bound_value.values=%test_threads.RECORDED_VALUES",
            "EVAL_ROLLOUT_STEPS=1",
        ]
        segmenter = rlseg.load(FAST_RUN, gin_params=bindings)
        segmenter.predictor.network.get_concrete_function()

    def run_loop(*_):
        bindings = gin.config_str()
        # TensorFlow's replica threads must see the training bindings.
        assert executor.submit(gin.config_str).result(TIMEOUT) == bindings
        executor.submit(load_and_predict).result(TIMEOUT)
        assert gin.config_str() == bindings
        raise InterruptedError

    monkeypatch.setattr(Trainer, "run", run_loop)
    bindings = *TINY_BINDINGS, "record_bound_value.value='fit'"
    with ThreadPoolExecutor(1) as executor, pytest.raises(InterruptedError):
        rlseg.fit("demo.gin", gin_params=bindings, data_dir=data, run_dir=tmp_path)
    assert RECORDED_VALUES == ["load"]


@pytest.mark.parametrize(
    ("device", "uses_worker_threads"),
    [
        (None, True),
        ("/CPU:0", True),
        ("/job:worker/replica:0/task:1/device:CPU:0", True),
        ("/CPU:1", False),
        ("/job:worker/replica:0/task:0/device:GPU:2", False),
    ],
)
def test_only_the_first_device_is_scored_concurrently(monkeypatch, device, uses_worker_threads):
    thread_ids = set()
    labels = np.zeros((2, 2), np.int16)

    class RecordingPredictor:
        step_count = 0

        def __call__(self, image, every_step, window_features):
            thread_ids.add(threading.get_ident())
            return SimpleNamespace(labels_by_step=[labels])

    predictor = RecordingPredictor()
    predictor.device = device
    reader = SimpleNamespace(classes=range(2))
    monkeypatch.setattr(concurrency, "count_usable_cores", lambda: 64)
    monkeypatch.setattr(tf.config.threading, "get_intra_op_parallelism_threads", lambda: 1)
    monkeypatch.setattr(
        evaluator, "iterate_full_images", lambda pairs, _: [(None, None, labels)] * 8
    )
    consumer_ids = set()
    observers = [lambda scored: consumer_ids.add(threading.get_ident())]
    confusions = evaluator.Evaluator([predictor], reader).count_confusions(range(8), observers)
    assert confusions.sum() == 32
    assert (thread_ids != consumer_ids) == uses_worker_threads


def test_feature_cache_uses_one_thread_at_a_time_on_other_devices():
    calls = {"/CPU:0": [], "/CPU:1": []}
    barrier = threading.Barrier(2)

    def trace_on_device(device, function, *_, xla):
        def run(images):
            calls[device].append(threading.get_ident())
            if device == "/CPU:0":
                barrier.wait(TIMEOUT)  # passes only if two calls overlap
            return function(images)

        return run

    def generate_batches():
        for start in range(0, 64, 8):
            fetching_threads.append(threading.get_ident())
            views = tf.range(start, start + 8, dtype=tf.int64)
            yield Batch(tf.zeros([8, 2, 2, 3], tf.uint8), 0, 0, views)

    fetching_threads = []
    strategy = SimpleNamespace(
        experimental_local_results=lambda batch: (batch, batch),
        experimental_distribute_values_from_function=lambda function: None,
    )
    devices = SimpleNamespace(
        local_names=list(calls), strategy=strategy, trace_on_device=trace_on_device
    )
    cache = FeatureCache("encoded", lambda images: [images], devices, False, 99, batch_size=1)
    next(prefetch_features(generate_batches(), [cache], 8))
    assert fetching_threads == [threading.get_ident()]  # no background prefetching
    assert len(calls["/CPU:1"]) == 4
    assert len(set(calls["/CPU:1"])) == 1
