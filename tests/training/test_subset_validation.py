"""The validation curve that custom.gin draws while it trains."""

from types import SimpleNamespace

import numpy as np
import pytest

from rlseg.data.data_source import DataSource
from rlseg.inference.predictor import InferenceConfig
from rlseg.runs.checkpoints import TrainState
from rlseg.training.callbacks import subset_validation
from rlseg.training.devices import Devices
from rlseg.training.validator import Validator
from tests.helpers import build_small_model


class SimulatedValidator:
    """Takes 1 s for an image's features and 0.1 s for its heads, on a simulated clock."""

    def __init__(self):
        self.pairs = range(1000)
        self.devices = SimpleNamespace(replica_count=1, broadcast_value=lambda value: value)
        self.seconds = 0
        self.cache = {}

    def cache_features(self, pairs):
        self.cache = {pair: self.cache.get(pair, False) for pair in pairs}

    def count_cacheable_images(self):
        return 1000

    def count_confusions(self, pairs):
        for pair in pairs:
            self.seconds += 0.1 if self.cache.get(pair) else 1.1
            if pair in self.cache:
                self.cache[pair] = True
        # Class 2 has no label, and one false positive.
        return np.array([[[8, 1, 1], [0, 9, 0], [0, 0, 0]]])


def test_checks_use_their_time_budget_and_average_the_labelled_classes(monkeypatch):
    validator = SimulatedValidator()
    logged = []
    checkpointing = SimpleNamespace(
        prepare_weights=lambda state: None,
        logging_callback=SimpleNamespace(log_subset_validation=lambda _, x: logged.append(x)),
    )
    labels = SimpleNamespace(check_unchanged=lambda: None)
    validation = SimpleNamespace(validator=validator, checkpointing=checkpointing, labels=labels)
    monkeypatch.setattr(
        subset_validation, "time", SimpleNamespace(monotonic=lambda: validator.seconds)
    )
    config = subset_validation.SubsetValidationConfig(time_share=0.1)
    callback = subset_validation.SubsetValidationCallback(
        config, validation, np.ones((1000, 3), bool)
    )
    for second in range(1000):
        callback.on_step_begin(TrainState(seconds=second), second / 1000)
    assert [scores["images"] for scores in logged] == [66] * 5
    assert validator.seconds == pytest.approx(100, abs=3)
    assert logged[0]["miou"] == pytest.approx((0.8 + 0.9) / 2)


@pytest.mark.parametrize("seed", range(5))
def test_a_short_prefix_covers_every_class(seed):
    rng = np.random.default_rng(seed)
    class_presence = rng.random((300, 20)) < np.geomspace(0.01, 0.3, 20)
    order = subset_validation.order_by_class_coverage(class_presence)
    assert sorted(order) == list(range(300))
    expected_counts = np.minimum(class_presence.sum(0), 2)
    assert (class_presence[order[:40]].sum(0) >= expected_counts).all()


def test_cached_features_give_the_same_counts_without_the_encoder(data):
    dataset = DataSource(str(data)).load()
    model = build_small_model()
    model.has_frozen_encoder = True
    inference_config = InferenceConfig(0, mirror=True)
    validator = Validator(model, inference_config, dataset.splits["val"], dataset.reader, Devices())
    validator.cache_features(validator.pairs)
    expected = validator.count_confusions(validator.pairs)
    for variable in model.variables.values():
        if variable.name.startswith(tuple(model.backbone.restored)):
            variable.assign(0 * variable + 1)
    np.testing.assert_array_equal(validator.count_confusions(validator.pairs), expected)
    validator.cache_features([])
    assert (validator.count_confusions(validator.pairs) != expected).any()
