"""Tests that predict's outputs stay consistent across interrupts, failures and reruns.

A colour threshold replaces the network, because only the file handling is under test.
"""

import csv
import hashlib
import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from rlseg import UserError
from rlseg.data.image_io.pixels import PixelFormat
from rlseg.data.labels.classes import Classes
from rlseg.data.sample_reader import SampleReader
from rlseg.exporters.directory import write_model_files
from rlseg.outputs import commits
from rlseg.outputs.batch import predict_files
from rlseg.utils.output_directory import LOCK_NAME, STAGING_NAME, open_output_directory
from rlseg.utils.output_manifest import MANIFEST_NAME, hash_contents
from tests.helpers import read_file_contents, save_image

CLASS_NAMES = ["background", "first", "second"]


def create_run(label, before_prediction=lambda: None):
    """Returns a run that predicts the class index `label` wherever an image is bright."""

    def predict(image):
        before_prediction()
        labels = (image[..., 0] > 127) * np.uint8(label)
        return SimpleNamespace(labels=labels, confidence=np.ones(labels.shape))

    classes = Classes(CLASS_NAMES, [0, 1, 2], [0, 1, 2], [])
    return SimpleNamespace(
        predictor=predict,
        classes=classes,
        reader=SampleReader(classes, PixelFormat()),
        inference_config=SimpleNamespace(steps=0),
        step=label,
    )


def write_images(directory, count, height=10):
    paths = []
    for index in range(count):
        pixels = np.zeros((32, 40, 3))
        pixels[4 : 4 + height, 4 : 14 + index] = 255
        paths.append(save_image(directory / f"{index}.png", pixels))
    return paths


def read_consistent_labels(directory):
    """Asserts that masks, table and COCO file agree, and returns each mask's class index."""
    masks = {path.name: np.asarray(Image.open(path)) for path in (directory / "masks").iterdir()}
    with (directory / "measurements.csv").open(newline="") as file:
        rows = [(row["mask"], row["class"], int(row["pixels"])) for row in csv.DictReader(file)]
    assert sorted(rows) == sorted(
        (f"masks/{name}", class_name, (mask == label).sum())
        for name, mask in masks.items()
        for label, class_name in enumerate(CLASS_NAMES)
    )
    labels = {name: mask.max() for name, mask in masks.items()}
    coco = json.loads((directory / "annotations/_annotations.coco.json").read_bytes())
    names = {image["id"]: image["file_name"] for image in coco["images"]}
    assert {names[item["image_id"]]: item["category_id"] for item in coco["annotations"]} == labels
    assert {path.name for path in directory.rglob(".*")} <= {LOCK_NAME, MANIFEST_NAME}
    return labels


def predict(run, inputs, directory):
    return predict_files(run, inputs, directory, annotations="coco")


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_commits_the_finished_images(tmp_path, monkeypatch, request):
    # A shell starts a background job with SIGINT ignored.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    inputs = write_images(tmp_path / "in", 20)
    predict(create_run(1), inputs, tmp_path / "out")
    monkeypatch.setattr(commits, "COMMIT_INTERVAL_FACTOR", 10**9)
    call_indices = iter(range(20))
    finished = []

    def interrupt_halfway():
        finished.append(index := next(call_indices))
        if index == 9:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        predict(create_run(2, interrupt_halfway), inputs, tmp_path / "out")
    labels = list(read_consistent_labels(tmp_path / "out").values())
    assert len(labels) == 20
    # Ctrl-C can also arrive between submitting an image and submitting its commit.
    assert len(finished) - 1 <= labels.count(2) < 20


def test_a_kill_before_any_rename_is_consistent_after_any_command(tmp_path, monkeypatch):
    inputs = write_images(tmp_path / "in", 2)
    predict(create_run(1), inputs, tmp_path / "out")
    snapshots = []
    original_replace = Path.replace

    def replace(source, destination):
        snapshots.append(tmp_path / f"snapshot{len(snapshots)}")
        shutil.copytree(tmp_path / "out", snapshots[-1], ignore=shutil.ignore_patterns(LOCK_NAME))
        return original_replace(source, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace)
        predict(create_run(2), inputs, tmp_path / "out")
    new_counts = []
    for snapshot in snapshots:
        write_model_files(snapshot, {"model.onnx": b"model"}, "weights")
        new_counts.append(list(read_consistent_labels(snapshot).values()).count(2))
    assert new_counts == sorted(new_counts)
    assert set(new_counts) == {0, 1, 2}


def test_another_image_at_a_reused_path_gets_separate_results(tmp_path):
    for label, height in ((1, 10), (1, 20), (2, 20)):
        predict(create_run(label), write_images(tmp_path / "source", 1, height), tmp_path / "out")
    assert read_consistent_labels(tmp_path / "out") == {"0.png": 1, "0-2.png": 2}
    predict(create_run(2), write_images(tmp_path / "moved", 1, 10), tmp_path / "out")
    assert read_consistent_labels(tmp_path / "out") == {"0.png": 2, "0-2.png": 2}


def test_two_commands_on_one_directory_keep_all_results(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        jobs = [
            pool.submit(predict, create_run(label), inputs, tmp_path / "out")
            for label, inputs in [(n, write_images(tmp_path / f"in{n}", 8, 10 * n)) for n in (1, 2)]
        ]
    assert [job.result() for job in jobs] == [[], []]
    assert sorted(read_consistent_labels(tmp_path / "out").values()) == [1] * 8 + [2] * 8


def deny_renaming(monkeypatch, path):
    """Makes `path` behave like a file that another program has open on Windows."""
    original_replace = Path.replace

    def replace(source, destination):
        if path in (source, destination):
            raise PermissionError(13, "The file is in use")
        return original_replace(source, destination)

    monkeypatch.setattr(Path, "replace", replace)


def test_an_open_overlay_fails_only_its_image(tmp_path, monkeypatch):
    inputs = write_images(tmp_path / "in", 3)
    predict(create_run(1), inputs, tmp_path / "out")
    deny_renaming(monkeypatch, tmp_path / "out/overlays/1.jpg")
    assert predict(create_run(2), inputs, tmp_path / "out") == [inputs[1]]
    assert read_consistent_labels(tmp_path / "out") == {"0.png": 2, "1.png": 1, "2.png": 2}


def test_an_open_table_defers_the_results_to_the_next_command(tmp_path, monkeypatch):
    inputs = write_images(tmp_path / "in", 3)
    predict(create_run(1), inputs, tmp_path / "out")
    previous_masks = read_file_contents(tmp_path / "out/masks")
    with monkeypatch.context() as patch:
        deny_renaming(patch, tmp_path / "out/measurements.csv")
        for expected_message in ("results of 3 images are staged", "Close it"):
            with pytest.raises(UserError, match=expected_message):
                predict(create_run(2), inputs, tmp_path / "out")
    assert read_file_contents(tmp_path / "out/masks") == previous_masks
    with open_output_directory(tmp_path / "out"):
        assert set(read_consistent_labels(tmp_path / "out").values()) == {2}


def test_a_failed_export_keeps_the_previous_one(tmp_path, monkeypatch):
    previous = {"saved_model.pb": b"1", "variables/variables.index": b"2", "classes.json": b"3"}
    write_model_files(tmp_path, previous, "old")
    deny_renaming(monkeypatch, tmp_path / "model.onnx")
    with pytest.raises(UserError, match=r"model\.onnx"):
        write_model_files(tmp_path, {"classes.json": b"4", "model.onnx": b"5"}, "new")
    assert {name: (tmp_path / name).read_bytes() for name in previous} == previous
    assert not (tmp_path / STAGING_NAME).exists()


def test_results_with_comments_and_no_manifest_are_replaced_unless_corrected(tmp_path):
    inputs = write_images(tmp_path / "in", 3)
    for path, compress_level in zip(inputs, (3, 3, 6), strict=True):
        metadata = PngImagePlugin.PngInfo()
        metadata.add_text("comment", f"{'0' * 16} {hash_contents(path)}")
        mask_path = tmp_path / "out/masks" / path.name
        save_image(mask_path, np.zeros((32, 40)), pnginfo=metadata, compress_level=compress_level)
    (tmp_path / "out/masks/.0123abcd.partial").write_bytes(b"left by a kill")
    assert not predict_files(create_run(1), inputs, tmp_path / "out")
    labels = {path.name: np.max(Image.open(path)) for path in (tmp_path / "out/masks").iterdir()}
    assert labels == {"0.png": 1, "1.png": 1, "2.png": 0, "2-2.png": 1}


def test_a_manifest_with_path_and_content_sources_is_read(tmp_path):
    (path,) = write_images(tmp_path / "in", 1)
    mask_path = save_image(tmp_path / "out/masks/0.png", np.zeros((32, 40)))
    keys = [hashlib.sha256(os.fsencode(name)).hexdigest()[:16] for name in ("masks/0.png", path)]
    line = f"\n{keys[0]} {hash_contents(mask_path)} {keys[1]} {hash_contents(path)}"
    (tmp_path / "out" / MANIFEST_NAME).write_text(line)
    predict(create_run(1), [path], tmp_path / "out")
    assert read_consistent_labels(tmp_path / "out") == {"0.png": 1}
