"""Automatic settings are resolved once, and kept when a run resumes on other devices."""

import numpy as np
import pytest

import rlseg
from rlseg.inference.predictor import InferenceConfig
from rlseg.runs.directory import RunDirectory
from rlseg.training.devices import Devices
from tests.helpers import CHECKPOINTS, list_checkpoint_steps, stub_training_step, write_pairs

AUTOMATIC_SETTINGS = "BATCH_SIZE", "TrainingStream.reuse", "Protocol.round_sizes"
SMALL_BINDINGS = "CROP_SIZE=24", "DINOv2.layers=(-1,)", "ROLLOUT_STEPS=0", "VALIDATE_EVERY=0"


@pytest.mark.parametrize(
    ("on_gpu", "expected"), [(True, ["16", "1", "True"]), (False, ["4", "4", "False"])]
)
def test_the_same_command_resumes_on_other_hardware(tmp_path, monkeypatch, on_gpu, expected):
    stub_training_step(monkeypatch)
    write_pairs(tmp_path / "data/images/train", tmp_path / "data/masks/train", 24)
    write_pairs(tmp_path / "data/images/val", tmp_path / "data/masks/val", 2, seed=1)
    for steps, are_gpus in ((1, on_gpu), (2, not on_gpu)):
        devices = Devices()
        devices.are_gpus = are_gpus
        monkeypatch.setattr("rlseg.training.session.Devices", lambda devices=devices: devices)
        rlseg.fit(
            "custom.gin",
            gin_params=[*SMALL_BINDINGS, "UPRIGHT=True", f"MAX_STEPS={steps}"],
            data_dir=tmp_path / "data",
            weights=CHECKPOINTS / "dinov2.safetensors",
            run_dir=tmp_path / "run",
        )
        stored = RunDirectory(tmp_path / "run").read_settings()
        assert [stored[name] for name in AUTOMATIC_SETTINGS] == expected
    assert list_checkpoint_steps(tmp_path / "run") == [1, 2]


@pytest.mark.parametrize("mirror", [True, False])
def test_best_mirrors_predictions_only_if_it_mirrors_crops(data, tmp_path, mirror):
    segmenter = rlseg.fit(
        ["custom.gin", "best.gin"],
        gin_params=[
            *SMALL_BINDINGS,
            "UPRIGHT=True",
            "MAX_STEPS=0",
            f"Augmentation.mirror={mirror}",
        ],
        data_dir=data,
        weights=CHECKPOINTS / "dinov2.safetensors",
        run_dir=tmp_path,
    )
    assert segmenter.inference_config.mirror is mirror


def test_size_rounding_limits_the_error_and_the_size_count():
    sizes = np.arange(1, 1024, 3)
    rounded = np.array(
        [int(InferenceConfig(round_sizes=True).compute_input_size(size, 512)[0]) for size in sizes]
    )
    assert np.abs(rounded / sizes - 1).max() <= 1 / 32
    assert len(set(rounded[sizes >= 512])) == 17
