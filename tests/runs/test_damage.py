"""Corrupt and re-saved files are read correctly or rejected, and no valid file is lost."""

import json
import shutil
import zipfile

import numpy as np
import pytest

import rlseg
from rlseg.backbones.sources import read_pretrained
from rlseg.runs.checkpoints import CheckpointManager, CorruptCheckpointError, TrainState
from rlseg.runs.directory import RunDirectory
from rlseg.runs.events import EventWriter, truncate_events
from rlseg.runs.metrics_log import read_lines, truncate_lines
from tests.helpers import (
    CHECKPOINTS,
    TINY_BINDINGS,
    get_checkpoint_path,
    read_event_steps,
    read_file_contents,
    read_jsonl,
    train_demo,
)
from tests.mutations import read_mutated_files
from tests.runs.test_format import FORMAT_1_DIRECTORY
from tests.training.test_training import resume_run

ARRAYS = {
    f"{prefix}/w{n}": np.arange(3.0) + n for prefix in ("base", "optimizer") for n in range(3)
}


@pytest.mark.parametrize("version", [1, 2])
def test_a_mutated_checkpoint_is_intact_or_rejected(tmp_path, version):
    checkpoints = CheckpointManager(tmp_path)
    state = TrainState(1, 2, 3.0)
    checkpoints.save(state, ARRAYS)
    if version == 1:
        text = np.frombuffer(json.dumps(vars(state)).encode(), np.uint8)
        np.savez(checkpoints.get_path(1), state=text, **ARRAYS)
    data = checkpoints.get_path(1).read_bytes()
    central_directory = range(data.index(b"PK\x01\x02"), len(data))
    results = list(
        read_mutated_files(
            checkpoints.get_path(1), lambda _: checkpoints.restore_latest(), 400, central_directory
        )
    )
    assert results
    for resumed, arrays in results:
        assert resumed == state
        np.testing.assert_equal(arrays, ARRAYS)


def test_a_checkpoint_resaved_without_an_array_is_rejected(tmp_path):
    checkpoints = CheckpointManager(tmp_path)
    checkpoints.save(TrainState(1), ARRAYS)
    with np.load(checkpoints.get_path(1)) as archive:
        incomplete_arrays = {name: archive[name] for name in archive if name != "optimizer/w1"}
    np.savez(checkpoints.get_path(1), **incomplete_arrays)
    with pytest.raises(CorruptCheckpointError, match="lacks"):
        checkpoints.read_arrays(1)


@pytest.mark.parametrize("name", ["mmseg50_legacy.pth", "mmseg18_aligned.pth"])
def test_a_mutated_pytorch_file_is_read_or_rejected(tmp_path, name):
    path = shutil.copy(CHECKPOINTS / name, tmp_path)
    original = read_pretrained(str(CHECKPOINTS / name))
    is_zip = zipfile.is_zipfile(path)
    size = (tmp_path / name).stat().st_size
    focus_range = range(size - 12_000, size) if is_zip else range(40_000)
    for pretrained in read_mutated_files(
        tmp_path / name, lambda p: read_pretrained(str(p)), 12, focus_range
    ):
        if is_zip:  # the older format has no checksum
            np.testing.assert_equal(pretrained.arrays, original.arrays)
        assert pretrained.spec.depth == original.spec.depth


def test_a_pickle_cannot_reserve_memory_through_its_memo(tmp_path):
    (tmp_path / "x.pth").write_bytes(b"\x80\x02}r\x00\x00\x00\x08.")
    with pytest.raises(rlseg.UserError, match="skips far ahead"):
        read_pretrained(str(tmp_path / "x.pth"))


def _count_palette_classes(run_directory):
    classes = run_directory.read_metadata().reading.classes
    return len(classes.palette[[*range(len(classes))]])


def _find_best_step_after_truncation(run_directory):
    truncate_lines(run_directory.metrics_path, 30)
    return run_directory.resolve_step("best")


@pytest.mark.parametrize(
    ("run", "name", "read", "count", "expected"),
    [
        ("format_1/paper", "run.json", _count_palette_classes, 60, {3}),
        ("format_2/large", "run.json", _count_palette_classes, 60, {3}),
        (
            "format_2/large",
            "splits.json",
            lambda run_directory: len(run_directory.read_splits().val),
            60,
            {0, 2},
        ),
        ("format_2/large", "metrics.jsonl", _find_best_step_after_truncation, 60, {30}),
        (
            "format_2/large",
            "config.gin",
            lambda run_directory: "SEED" in run_directory.read_settings(),
            6,
            {0, 1},
        ),
    ],
)
def test_mutated_metadata_and_logs_are_read_or_rejected(tmp_path, run, name, read, count, expected):
    run_directory = RunDirectory(shutil.copytree(FORMAT_1_DIRECTORY.parent / run, tmp_path / "run"))
    run_directory.config_path.write_text("DATA_DIR = 'data'\nSEED = 0\nModel.backbone = @DINOv2\n")
    assert (
        set(read_mutated_files(run_directory.path / name, lambda _: read(run_directory), count))
        <= expected
    )


def test_mutated_event_files_are_truncated_without_an_error(tmp_path):
    writer = EventWriter(tmp_path)
    for step in range(4):
        writer.write(step, [None])
    original = writer.path.read_bytes()
    truncate_events(tmp_path, 1)
    truncated = writer.path.read_bytes()
    writer.path.write_bytes(original)

    def truncate_and_read(path):
        before = path.read_bytes()
        truncate_events(tmp_path, 1)
        return before, path.read_bytes()

    assert len(truncated) < len(original)
    assert all(
        after in (before, truncated)
        for before, after in read_mutated_files(writer.path, truncate_and_read, 200)
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_saved_by_an_editor_keeps_its_history(trained, tmp_path, encoding):
    run = shutil.copytree(trained, tmp_path / "run")
    before = read_jsonl(run / "metrics.jsonl")
    best = RunDirectory(run).find_best_step()
    text = (run / "metrics.jsonl").read_text("utf-8").strip().replace("\n", "\r\n\r\n")
    (run / "metrics.jsonl").write_bytes(text.encode(encoding))
    assert RunDirectory(run).find_best_step() == best
    resume_run(run)
    assert read_jsonl(run / "metrics.jsonl") == before


def test_a_corrupt_line_is_reported_and_an_incomplete_last_line_is_skipped(tmp_path):
    path = tmp_path / "metrics.jsonl"
    line = '{"step": 1, "split": "train"}\n'
    path.write_text(line + line[:9])
    assert len(read_lines(path)) == 1
    path.write_text(line + '{"step": 2, "split": "val"}\n' + line)
    with pytest.raises(rlseg.UserError, match="line 2 is damaged"):
        truncate_lines(path, 0)
    assert path.read_text().count("\n") == 3


@pytest.mark.parametrize("text", ['{"format": 1}', '{"lr": 3}', "[]", "not JSON"])
def test_an_unrelated_run_json_is_not_modified(data, tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(rlseg.UserError, match="Choose another --run_dir"):
        train_demo(data, tmp_path, *TINY_BINDINGS)
    assert read_file_contents(tmp_path) == {tmp_path / "run.json": text.encode()}


def test_a_run_with_special_characters_in_its_data_path_reopens(data, tmp_path):
    data_copy = shutil.copytree(data, tmp_path / "my\N{NO-BREAK SPACE}100%DATA #1")
    train_demo(data_copy, tmp_path / "run", *TINY_BINDINGS, "MAX_STEPS=0", "VALIDATE_EVERY=0")
    assert rlseg.load(tmp_path / "run").source.directory == str(data_copy)
    assert get_checkpoint_path(tmp_path / "run").exists()


def test_event_files_are_written_without_tensorflow(data, tmp_path, monkeypatch):
    """On Windows it cannot, under a path that is not ASCII."""
    monkeypatch.delattr("tensorflow.summary.create_file_writer")
    train_demo(data, tmp_path / "José", *TINY_BINDINGS, "MAX_STEPS=0", "ROLLOUT_STEPS=0")
    assert read_event_steps(tmp_path / "José/tensorboard")["rollout"] == [0]
