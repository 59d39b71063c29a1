"""The training loop, the run directory and resuming."""

import errno
import os
import shlex
import shutil
import signal
import sys
import time

import numpy as np
import pytest
from PIL import Image

from rlseg.nn.precision import resolve_compute_config
from rlseg.runs.checkpoints import CheckpointManager, TrainState
from rlseg.runs.directory import RunDirectory
from rlseg.runs.metrics_log import append_line
from rlseg.training import train_step as step_module
from rlseg.utils.errors import UserError
from tests.helpers import (
    FAST_FLAGS,
    TINY_BINDINGS,
    TINY_FAST_BINDINGS,
    assert_same_weights,
    call_command,
    list_checkpoint_steps,
    make_gin_flags,
    make_train_arguments,
    mark_slow,
    read_checkpoint_weights,
    read_event_steps,
    read_jsonl,
    save_image,
    start_command,
    train_demo,
    wait_for_exit,
    wait_until,
)


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "moved")


def resume_run(run, *bindings, flags=()):
    return call_command(
        "train",
        "--gin_file",
        run / "config.gin",
        "--run_dir",
        run,
        *flags,
        *make_gin_flags(*bindings),
    )


def test_training_reduces_the_loss_and_writes_the_run_directory(trained):
    training, validation = (
        read_jsonl(trained / "metrics.jsonl", split) for split in ("train", "val")
    )
    assert [line["step"] for line in training + validation] == [10, 20, 30, 40, 20, 40]
    assert training[-1]["loss/classification"] < training[0]["loss/classification"] * 0.7
    assert all(line["images_per_second"] > 0 and line["seconds"] > 0 for line in training)
    assert validation[-1]["miou"] == validation[-1]["miou_by_step"][2] > 0.6
    assert list_checkpoint_steps(trained) == [20, 30, 40]


def test_tensorboard_has_every_panel(trained):
    heads = ("backbone", "base", "classification", "policy")
    assert read_event_steps(trained / "tensorboard").keys() >= {
        *("config", "rollout", "train/accuracy", 'class_iou/<b>&"é', "base/output/kernel"),
        *(f"loss/{n}" for n in ("total", "classification", "policy", "value", "negative_entropy")),
        *(
            f"{category}/{head}"
            for category in ("learning_rate", "gradient_norm")
            for head in heads
        ),
        *(f"policy/{n}" for n in ("reward", "value", "entropy", "explained_variance", "adopted")),
        *(f"speed/{n}" for n in ("images_per_second", "input_wait_seconds", "peak_memory_gb")),
        *(f"miou/step_{step}" for step in range(3)),
    }


def test_resuming_a_finished_run_changes_nothing(run, caplog):
    before = (run / "metrics.jsonl").read_bytes()
    assert resume_run(run) == 0
    assert "finished at step 40" in caplog.text
    assert (run / "metrics.jsonl").read_bytes() == before


def test_resume_skips_a_corrupt_checkpoint_and_reaches_the_same_weights(
    trained, run, data, tmp_path, caplog
):
    newest = run / "checkpoints/step-00000040.npz"
    damaged = bytearray(newest.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    newest.write_bytes(damaged)
    resume_run(run, flags=["--data_dir", shutil.copytree(data, tmp_path / "moved data")])
    assert "step-00000040.npz is damaged" in caplog.text
    assert "DATA_DIR" in RunDirectory(run).read_metadata().changes[0]["change"]
    assert_same_weights(trained, run)
    assert [line["step"] for line in read_jsonl(run / "metrics.jsonl")] == [10, 20, 20, 30, 40, 40]
    assert read_event_steps(run / "tensorboard")["loss/total"] == [10, 20, 30, 40]
    seconds = [line["seconds"] for line in read_jsonl(run / "metrics.jsonl")]
    assert seconds == sorted(seconds)


@pytest.mark.parametrize(
    "binding", ["BaseHead.width=48", "SEED=1", "BATCH_SIZE=3", "BACKBONE_LR_RATIO=0"]
)
def test_resume_rejects_an_immutable_setting_by_name(run, binding):
    before = (run / "config.gin").read_bytes()
    with pytest.raises(UserError, match=rf"(?s)--run_dir.*{binding.split('=')[0]}"):
        resume_run(run, binding)
    assert (run / "config.gin").read_bytes() == before


def test_resume_rejects_changed_data_and_prints_a_continuation_command(run, data, tmp_path, caplog):
    data_copy = shutil.copytree(data, tmp_path / "other")
    for category in ("images", "masks"):
        (data_copy / category / "train/0_0.png").unlink()
    with pytest.raises(UserError, match=r"the training data: 12 pairs.* -> 11 pairs") as raised:
        resume_run(run, "MAX_STEPS=0", "VALIDATE_EVERY=0", flags=["--data_dir", data_copy])
    if sys.platform != "win32":  # where the command is quoted for PowerShell
        call_command("train", *shlex.split(str(raised.value).splitlines()[-1])[3:])
        assert f"Restored step 40 of {run}" in caplog.text


def test_resume_rejects_a_new_class_and_prints_a_continuation_command(run, data, tmp_path):
    data_copy = shutil.copytree(data, tmp_path / "other")
    save_image(
        data_copy / "masks/train/0_0.png", np.asarray(Image.open(data / "masks/train/0_0.png")) | 3
    )
    with pytest.raises(UserError, match=r"(?s)0_0.png holds 3.*added classes.*--weights"):
        resume_run(run, flags=["--data_dir", data_copy])


def test_locked_and_unrelated_directories_are_rejected(run, data, tmp_path):
    with RunDirectory(run).acquire_lock(), pytest.raises(UserError, match="Another trainer"):
        resume_run(run)
    (tmp_path / "unrelated/checkpoints").mkdir(parents=True)
    with pytest.raises(UserError, match="another program's run"):
        train_demo(data, tmp_path / "unrelated")


def test_the_time_limit_excludes_data_validation_and_compilation(data, tmp_path):
    """The limit is a small fraction of the time that either takes."""
    limits = "MAX_STEPS=None", "MAX_MINUTES=0.0001", "VALIDATE_EVERY=0", "ROLLOUT_STEPS=0"
    train_demo(data, tmp_path, *TINY_BINDINGS, *limits)
    (line,) = read_jsonl(tmp_path / "metrics.jsonl")
    assert line["step"] > 1
    assert list_checkpoint_steps(tmp_path) == [line["step"]]
    assert (tmp_path / "finished").exists()


def test_a_run_that_never_trained_is_not_finished(data, tmp_path):
    train_demo(
        data, tmp_path, *TINY_BINDINGS, "MAX_MINUTES=0", "VALIDATE_EVERY=0", "ROLLOUT_STEPS=0"
    )
    assert list_checkpoint_steps(tmp_path) == [0]
    assert not (tmp_path / "finished").exists()


def test_limits_and_intervals_in_epochs_and_a_profile(data, tmp_path):
    """Twelve images with a batch size of five make three steps per epoch."""
    epochs = "MAX_EPOCHS=4", "LOG_EVERY_EPOCHS=1", "VALIDATE_EVERY_EPOCHS=2"
    other_bindings = "CHECKPOINT_EVERY_EPOCHS=1.5", "BATCH_SIZE=5", "PROFILE_STEPS=(2, 3)"
    train_demo(data, tmp_path, *TINY_BINDINGS, "ROLLOUT_STEPS=0", *epochs, *other_bindings)
    assert [line["step"] for line in read_jsonl(tmp_path / "metrics.jsonl", "train")] == [
        3,
        6,
        9,
        12,
    ]
    assert [line["step"] for line in read_jsonl(tmp_path / "metrics.jsonl", "val")] == [6, 12]
    assert list_checkpoint_steps(tmp_path)[-2:] == [8, 12]
    (profile,) = tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    assert b"Conv2D" in profile.read_bytes()


def test_nonfinite_steps_are_skipped_and_repeated_ones_end_the_run(
    data, tmp_path, monkeypatch, caplog
):
    original_call = step_module.TrainStep.__call__
    calls = []

    def call_with_nan(self, batches, learning_rate, step, loss_scale):
        calls.append(step)
        bias = self.model.base.output.bias
        if len(calls) != 2 and len(calls) < 6:
            return original_call(self, batches, learning_rate, step, loss_scale)
        before = {name: variable.numpy() for name, variable in self.variables.items()}
        bias.assign_add([np.nan, 0, 0])
        result = original_call(self, batches, learning_rate, step, loss_scale)
        bias.assign(before["base/output/bias"])
        assert all(np.array_equal(before[n], variable) for n, variable in self.variables.items())
        return result

    monkeypatch.setattr(step_module.TrainStep, "__call__", call_with_nan)
    with pytest.raises(UserError, match=r"10 consecutive batches .* the classification loss"):
        train_demo(data, tmp_path, *TINY_BINDINGS, "CHECKPOINT_EVERY=1", "ROLLOUT_STEPS=0")
    assert "Skipped a batch after step 1" in caplog.text
    assert list_checkpoint_steps(tmp_path)[-1] == 4
    assert all(np.isfinite(array).all() for array in read_checkpoint_weights(tmp_path).values())


@pytest.mark.usefixtures("grappler")
def test_float16_lowers_its_loss_scale_until_gradients_are_finite(data, tmp_path, monkeypatch):
    monkeypatch.setattr("rlseg.training.loss_scaler.INITIAL_LOSS_SCALE", 2.0**30)
    train_demo(
        data,
        tmp_path,
        *TINY_BINDINGS,
        "PRECISION=float16",
        "MAX_STEPS=2",
        "VALIDATE_EVERY=0",
        "ROLLOUT_STEPS=0",
    )
    assert 1 < CheckpointManager(tmp_path / "checkpoints").read_state(2).loss_scale < 2**25
    assert 0.01 < read_jsonl(tmp_path / "metrics.jsonl")[0]["gradient_norm/base"] < 100


@pytest.mark.usefixtures("grappler")
def test_the_fast_recipe_trains_in_mixed_precision(data, tmp_path):
    settings = "PRECISION=bfloat16", "MAX_STEPS=12", "LOG_EVERY=4"
    train_demo(data, tmp_path, *TINY_FAST_BINDINGS, *settings, flags=FAST_FLAGS)
    first, _, last, validation = read_jsonl(tmp_path / "metrics.jsonl")
    assert last["loss/classification"] < first["loss/classification"]
    assert min(last[f"gradient_norm/{head}"] for head in ("base", "classification", "policy")) > 0
    assert validation["pixel_accuracy"] > 0.4


def test_a_full_disk_loses_no_checkpoint(tmp_path, monkeypatch):
    checkpoints = CheckpointManager(tmp_path)
    arrays = {"w": np.arange(3.0)}
    checkpoints.save(TrainState(step=1), arrays)

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(UserError, match="No space left"):
        checkpoints.save(TrainState(step=2), arrays)
    assert [path.name for path in tmp_path.iterdir()] == ["step-00000001.npz"]
    np.testing.assert_array_equal(checkpoints.restore_latest()[1]["w"], arrays["w"])


def test_pruning_keeps_the_best_and_latest_checkpoints(tmp_path):
    run_directory = RunDirectory(tmp_path)
    for step in range(1, 8):
        run_directory.checkpoints.save(TrainState(step=step), {})
        run_directory.checkpoints.prune(2, run_directory.find_best_step())
        append_line(
            run_directory.metrics_path,
            {"step": step, "split": "val", "miou": 1 - abs(step - 2) / 10},
        )
    assert run_directory.checkpoints.list_steps() == [2, 6, 7]
    assert [run_directory.resolve_step(checkpoint) for checkpoint in ("best", "latest", "6")] == [
        2,
        7,
        6,
    ]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send a process SIGTERM")
@pytest.mark.parametrize("rollout", [0, mark_slow(2)])
@pytest.mark.usefixtures("grappler")
def test_resuming_after_kills_and_signals_reaches_the_same_weights(
    data, tmp_path, monkeypatch, rollout
):
    """RLSEG_TEST_KILLS=20 runs the long form."""
    # The commands must round as this process does, which imported TensorFlow by itself.
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", str(int(resolve_compute_config().onednn)))
    kill_count = int(os.environ.get("RLSEG_TEST_KILLS", 2))
    rng = np.random.default_rng(0)
    steps = (15 if rollout else 30) * (kill_count + 4)
    run = tmp_path / "killed"
    settings = *TINY_BINDINGS, f"MAX_STEPS={steps}", "LOG_EVERY=1", "CHECKPOINT_EVERY=3"
    settings += "VALIDATE_EVERY=25", f"ROLLOUT_STEPS={rollout}"
    for attempt in range(kill_count + 1):
        before = max(list_checkpoint_steps(run), default=0)
        trainer = start_command("train", *make_train_arguments(data, run, *settings))
        wait_until(
            lambda before=before: max(list_checkpoint_steps(run), default=0) > before, trainer
        )
        if attempt % 2:
            wait_until(lambda: any((run / "checkpoints").glob(".*.partial")), trainer)
        else:
            time.sleep(rng.uniform(0, 0.15))
        if attempt < kill_count:
            trainer.kill()
            wait_for_exit(trainer, -signal.SIGKILL)
        else:
            trainer.terminate()
            assert "The same command resumes it" in wait_for_exit(trainer, 128 + signal.SIGTERM)
    for run_directory in (run, tmp_path / "uninterrupted"):
        train_demo(data, run_directory, *settings)
    assert_same_weights(tmp_path / "uninterrupted", run)
    every_step = list(range(1, steps + 1))
    assert [line["step"] for line in read_jsonl(run / "metrics.jsonl", "train")] == every_step
    assert read_event_steps(run / "tensorboard")["loss/total"] == every_step
    assert (run / "log.txt").read_text(encoding="utf-8").count("Resuming") >= kill_count
