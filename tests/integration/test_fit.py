"""Tests `rlseg.fit`, and the subset validation and final report of custom.gin."""

import os
import shutil
import subprocess
import sys
import threading

import gin
import pytest

import rlseg
from rlseg.training.callbacks import subset_validation
from tests.helpers import (
    CHECKPOINTS,
    ROOT,
    TINY_BINDINGS,
    TINY_FAST_BINDINGS,
    read_jsonl,
    stub_training_step,
)

DINOV2_WEIGHTS = CHECKPOINTS / "dinov2.safetensors"
CUSTOM_BINDINGS = *TINY_FAST_BINDINGS, "Fit.enlarge_to=1", "ROLLOUT_STEPS=0"


def test_example_trains_and_exports_with_empty_stderr(data, tmp_path):
    data = shutil.copytree(data, tmp_path / "data")
    (data / "classes.txt").write_text("ground\nwall\nsky\n")
    bindings = *CUSTOM_BINDINGS, "MAX_STEPS=30", f"WEIGHTS={DINOV2_WEIGHTS.as_posix()!r}"
    command = [sys.executable, "-m", "examples.train_and_export", data, tmp_path / "run", *bindings]
    # Without this variable, rlseg itself must suppress TensorFlow's start-up messages.
    environment = {
        name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"
    }
    result = subprocess.run(
        command, cwd=ROOT, capture_output=True, encoding="utf-8", env=environment
    )
    assert (result.returncode, result.stderr) == (0, "")
    logged_miou = read_jsonl(tmp_path / "run/metrics.jsonl")[-1]["miou"]
    assert result.stdout.count(f"mIoU {logged_miou:.1%} on 5 images") == 1
    for fragment in ("IoU %\nground ", "val-30.html", "python -m rlseg.predict --run_dir"):
        assert fragment in result.stdout
    for name in ("exported/saved_model.pb", "example.png", "reports/val-30.html"):
        assert (tmp_path / "run" / name).is_file()


def test_timed_runs_work_in_any_thread_and_preserve_caller_bindings(data, tmp_path):
    bindings = (
        *TINY_BINDINGS,
        "MAX_STEPS=None",
        "MAX_MINUTES=0.005",
        "ROLLOUT_STEPS=0",
        "VALIDATE_EVERY=0",
    )
    gin.bind_parameter("%CALLER_MACRO", 1)
    steps = []

    def fit_demo(name):
        steps.append(
            rlseg.fit("demo.gin", gin_params=bindings, data_dir=data, run_dir=tmp_path / name).step
        )

    fit_demo("first")
    thread = threading.Thread(target=fit_demo, args=["second"])
    thread.start()
    thread.join()
    assert len(steps) == 2
    assert min(steps) > 1
    assert (tmp_path / "second/log.txt").read_text("utf-8").count("Training on") == 1
    assert gin.query_parameter("%CALLER_MACRO") == 1
    with pytest.raises(rlseg.UserError, match="Restart Python"):
        rlseg.fit("demo.gin", gin_params="NUM_DEVICES=3", run_dir=tmp_path / "third")


@pytest.mark.parametrize(("image_count", "split"), [(5, "val"), (3, "val_sample")])
def test_custom_recipe_validates_during_training(
    data, tmp_path, monkeypatch, capsys, image_count, split
):
    monkeypatch.setattr(subset_validation, "MIN_CHECK_SECONDS", 0)
    monkeypatch.setattr(
        subset_validation.SubsetValidationCallback, "estimate_image_count", lambda *_: image_count
    )
    stub_training_step(monkeypatch)
    bindings = *CUSTOM_BINDINGS, "MAX_STEPS=12"
    monkeypatch.setattr("rlseg.methods.base_head.BaseHead.__call__", predict_first_class)
    rlseg.fit(
        "custom.gin", gin_params=bindings, data_dir=data, weights=DINOV2_WEIGHTS, run_dir=tmp_path
    )
    validations = [
        record for record in read_jsonl(tmp_path / "metrics.jsonl") if record["split"] != "train"
    ]
    expected = [*((step, split, image_count) for step in (2, 4, 6, 8, 10)), (12, "val", 5)]
    assert [
        (record["step"], record["split"], record["images"]) for record in validations
    ] == expected
    assert 'Classes with an IoU of 0: <b>&"é, sky.' in capsys.readouterr().out


def predict_first_class(self, features, rng):
    return self.output(self.conv(features)) * 0 + [1.0, 0, 0]
