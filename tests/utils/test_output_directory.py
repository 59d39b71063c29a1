"""Tests locking, atomic commits and recovery, and the files that a report may replace."""

import errno
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from rlseg import UserError, check_data
from rlseg.outputs import commits
from rlseg.utils import output_directory
from rlseg.utils.output_directory import LOCK_NAME, STAGING_NAME, open_output_directory
from rlseg.utils.output_manifest import MANIFEST_NAME
from tests.helpers import read_file_contents

OLD_FILES = {"a": b"old a", "sub/b": b"old b", "obsolete/c": b"old c"}
NEW_FILES = {"a": b"new a", "sub/b": b"new b", "d": b"new d"}
RENAME_COUNT = 7  # the journal, three old files and three new ones


def write_files(directory, files, removed=()):
    with open_output_directory(directory) as output:
        transaction = output.begin_transaction()
        for name, data in files.items():
            transaction.write(directory / name, data)
        for name in removed:
            transaction.remove(directory / name)
        output.commit(transaction)


def read_files(directory):
    """Returns all files but the manifest and the lock, so it includes any temporary file."""
    return {
        path.relative_to(directory).as_posix(): data
        for path, data in read_file_contents(directory).items()
        if path.name not in (LOCK_NAME, MANIFEST_NAME)
    }


def call_before_rename(monkeypatch, rename_index, callback):
    original_replace = Path.replace
    indices = iter(range(1000))

    def replace(source, destination):
        if next(indices) == rename_index:
            callback()
        return original_replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace)


@pytest.mark.parametrize("error_type", [PermissionError, KeyboardInterrupt])
@pytest.mark.parametrize("rename_index", range(RENAME_COUNT))
def test_a_failed_commit_keeps_the_previous_files(tmp_path, monkeypatch, rename_index, error_type):
    def raise_error():
        raise error_type

    write_files(tmp_path, OLD_FILES)
    call_before_rename(monkeypatch, rename_index, raise_error)
    with pytest.raises((error_type, UserError)):
        write_files(tmp_path, NEW_FILES, ["obsolete/c"])
    assert read_files(tmp_path) == OLD_FILES
    write_files(tmp_path, NEW_FILES, ["obsolete/c"])
    assert read_files(tmp_path) == NEW_FILES
    assert not (tmp_path / "obsolete").exists()


def snapshot_commit(tmp_path, monkeypatch, rename_index):
    """Returns a copy of a directory as a kill before one of a commit's renames would leave it."""
    directory = tmp_path / "out"
    snapshot = tmp_path / "snapshot"
    write_files(directory, OLD_FILES)
    ignore = shutil.ignore_patterns(LOCK_NAME)
    call_before_rename(
        monkeypatch, rename_index, lambda: shutil.copytree(directory, snapshot, ignore=ignore)
    )
    write_files(directory, NEW_FILES, ["obsolete/c"])
    return snapshot


@pytest.mark.parametrize("rename_index", range(RENAME_COUNT))
def test_the_next_command_completes_a_killed_commit(tmp_path, monkeypatch, rename_index):
    directory = snapshot_commit(tmp_path, monkeypatch, rename_index)
    visible = [data for name, data in read_files(directory).items() if STAGING_NAME not in name]
    assert len({data[:3] for data in visible}) <= 1
    write_files(directory, {})
    assert read_files(directory) == (NEW_FILES if rename_index else OLD_FILES)


@pytest.mark.parametrize("rename_index", [1, 4, 6])
def test_recovery_keeps_a_file_edited_after_the_kill(tmp_path, monkeypatch, rename_index):
    directory = snapshot_commit(tmp_path, monkeypatch, rename_index)
    (directory / "a").write_bytes(b"edited")
    write_files(directory, {})
    assert read_files(directory) == NEW_FILES | {"a": b"edited"}


def test_a_commit_never_replaces_an_edited_file(tmp_path):
    write_files(tmp_path, OLD_FILES)
    (tmp_path / "sub/b").write_bytes(b"edited")
    with pytest.raises(UserError, match="modified"):
        write_files(tmp_path, NEW_FILES)
    assert read_files(tmp_path) == OLD_FILES | {"sub/b": b"edited"}


def test_a_subdirectory_can_be_on_another_file_system(tmp_path, monkeypatch):
    original_replace = Path.replace

    def replace(source, destination):
        if (source.parent.name == "sub") != (destination.parent.name == "sub"):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return original_replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace)
    write_files(tmp_path, OLD_FILES)
    write_files(tmp_path, NEW_FILES, ["obsolete/c"])
    assert read_files(tmp_path) == NEW_FILES


def test_a_second_command_waits_and_sees_the_first_ones_manifest(tmp_path, monkeypatch):
    is_waiting = threading.Event()
    monkeypatch.setattr(output_directory.logger, "info", lambda message: is_waiting.set())
    with ThreadPoolExecutor(1) as pool, open_output_directory(tmp_path) as output:
        transaction = output.begin_transaction()
        transaction.write(tmp_path / "a", b"first")
        second = pool.submit(write_files, tmp_path, {"a": b"second"})
        assert is_waiting.wait(60)
        output.commit(transaction)
        assert read_files(tmp_path) == {"a": b"first"}
    second.result()
    assert read_files(tmp_path) == {"a": b"second"}


def test_summary_rewrites_are_linear_in_the_image_count(tmp_path, monkeypatch):
    """On a simulated clock, an image takes 10 ticks and writing a summary row takes 1."""
    clock = SimpleNamespace(ticks=0, row_count=0)
    monkeypatch.setattr(commits, "time", SimpleNamespace(monotonic=lambda: clock.ticks))

    def stage_summaries(transaction, rows):
        clock.row_count += len(rows)
        clock.ticks += clock.row_count

    with open_output_directory(tmp_path) as output:
        committer = commits.BatchCommitter(output, stage_summaries)
        for index in range(2000):
            clock.ticks += 10
            committer.add(commits.StagedResult(tmp_path, output.begin_transaction()), index)
        committer.finish()
    assert committer.committed_count == clock.row_count == 2000
    assert clock.ticks <= 1.3 * 10 * 2000


def run_check_data(data, output):
    flags = "--gin_file", "custom.gin", "--data_dir", str(data), "--output", str(output)
    return check_data.main(check_data.build_parser().parse_args(flags))


@pytest.mark.parametrize(
    "text", ['{"images": [], "annotations": []}', "{}", "[]", '{"train": {"images": 3}}', "[1"]
)
def test_check_data_never_replaces_other_json(data, tmp_path, text):
    (tmp_path / "labels.json").write_text(text)
    with pytest.raises(UserError, match="not an earlier report"):
        run_check_data(data, tmp_path / "labels.json")
    assert read_file_contents(tmp_path) == {tmp_path / "labels.json": text.encode()}


def test_check_data_replaces_only_its_own_report_and_contact_sheet(data, tmp_path):
    report_path = tmp_path / "r.json"
    sheet_path = tmp_path / "r_samples.png"
    Image.new("RGB", (596, 50), "red").save(sheet_path)
    with pytest.raises(UserError, match=r"r_samples\.png is not an earlier report"):
        run_check_data(data, report_path)
    assert list(tmp_path.iterdir()) == [sheet_path]
    sheet_path.unlink()
    assert run_check_data(data, report_path) == 0
    (tmp_path / MANIFEST_NAME).unlink()  # earlier versions listed no report in a manifest
    assert run_check_data(data, report_path) == 0
    assert run_check_data(data, report_path) == 0
    report_path.write_text(json.dumps(json.loads(report_path.read_bytes()) | {"note": "edited"}))
    with pytest.raises(UserError, match="was modified"):
        run_check_data(data, report_path)
