"""Tests that evaluate, predict and export agree with each other and with references."""

import html
import json
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn.metrics import accuracy_score, f1_score, jaccard_score, precision_score, recall_score

import rlseg
from rlseg.evaluation.watcher import try_score_checkpoint
from tests.helpers import (
    CLASS_COLOURS,
    FAST_FLAGS,
    TINY_BINDINGS,
    TINY_FAST_BINDINGS,
    call_command,
    list_checkpoint_steps,
    make_gin_flags,
    make_train_arguments,
    read_event_steps,
    read_jsonl,
    start_command,
    train_demo,
    wait_for_exit,
    wait_until,
)


@pytest.fixture(scope="module", params=["paper", "fast"])
def run(request, data, tmp_path_factory):
    if request.param == "paper":
        return request.getfixturevalue("trained")
    directory = tmp_path_factory.mktemp("fast")
    train_demo(data, directory, *TINY_FAST_BINDINGS, "MAX_STEPS=40", flags=FAST_FLAGS)
    return directory


def read_pixels(directory):
    return np.concatenate([np.ravel(Image.open(path)) for path in sorted(directory.iterdir())])


def test_scores_match_scikit_learn_and_logged_validation(run, data, tmp_path):
    call_command(
        "evaluate", "--run_dir", run, "--checkpoint", "latest", "--output", tmp_path / "r.json"
    )
    call_command(
        "predict",
        "--run_dir",
        run,
        "--checkpoint",
        40,
        "--output_dir",
        tmp_path,
        data / "images/val",
    )
    scores = json.loads((tmp_path / "r.json").read_bytes())
    labels = read_pixels(data / "masks/val")
    predicted = read_pixels(tmp_path / "masks")
    scored_labels = labels[labels != 255], predicted[labels != 255]
    assert scores["images"] == 5
    assert list(scores["class_iou"].values()) == pytest.approx(
        jaccard_score(*scored_labels, average=None)
    )
    for key, reference in (
        ("dice", f1_score),
        ("precision", precision_score),
        ("recall", recall_score),
    ):
        actual = [value or 0 for value in scores[f"class_{key}"].values()]
        assert actual == pytest.approx(reference(*scored_labels, average=None))
    assert scores["look_share"] == pytest.approx(read_pixels(tmp_path / "uncertain").mean() / 255)
    assert scores["miou"] == pytest.approx(jaccard_score(*scored_labels, average="macro"))
    assert scores["pixel_accuracy"] == pytest.approx(accuracy_score(*scored_labels))
    assert scores["mean_class_accuracy"] == pytest.approx(
        recall_score(*scored_labels, average="macro")
    )
    assert scores["miou_by_step"] == read_jsonl(run / "metrics.jsonl", "val")[-1]["miou_by_step"]
    assert len(scores["milliseconds_by_step"]) == 3
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert '<b>&"é' in html.unescape(page)
    assert "<b>" not in page


def test_evaluate_scores_all_checkpoints_on_a_list_file(trained, tmp_path):
    (tmp_path / "two.txt").write_text(
        "\n".join(f"images/val/1_{n}.png masks/val/1_{n}.png" for n in (0, 1))
    )
    flags = "--checkpoint", "all", "--split", tmp_path / "two.txt", "--output", tmp_path / "r.json"
    call_command("evaluate", "--run_dir", trained, *flags, *make_gin_flags("EVAL_ROLLOUT_STEPS=0"))
    scores = json.loads((tmp_path / "r.json").read_bytes())
    assert [(entry["step"], entry["images"]) for entry in scores["checkpoints"]] == [
        (20, 2),
        (30, 2),
        (40, 2),
    ]
    assert scores["miou"] == max(entry["miou"] for entry in scores["checkpoints"])


STANDALONE_SCRIPT = """
import sys, numpy, tensorflow
model = tensorflow.saved_model.load("exported")
numpy.savez("labels", *(model(image[None])["labels"][0] for image in numpy.load("images.npz").values()))
assert "rlseg" not in sys.modules
"""


def test_exports_agree_with_predict(run, trained, tmp_path):
    rng = np.random.default_rng(0)
    bindings = ["Fit.long_side=150"]
    if run == trained:  # the paper's rollout steps are identical, and each is slow to convert
        bindings.append("EVAL_ROLLOUT_STEPS=1")
    scene = CLASS_COLOURS[rng.integers(0, 3, (12, 12)).repeat(20, 0).repeat(20, 1)]
    scene = (scene + rng.integers(-30, 30, scene.shape)).astype(np.uint8)
    images = [scene[:33, :33], scene[:100, :64], scene[:201, :240]]
    for export_format in ("saved_model", "onnx"):
        call_command(
            "export",
            "--run_dir",
            run,
            "--output_dir",
            tmp_path / "exported",
            "--format",
            export_format,
            *make_gin_flags(*bindings),
        )
    np.savez(tmp_path / "images.npz", *images)
    subprocess.run([sys.executable, "-c", STANDALONE_SCRIPT], cwd=tmp_path, check=True)
    session = onnxruntime.InferenceSession(tmp_path / "exported/model.onnx")
    segmenter = rlseg.load(run, gin_params=bindings)
    for image, saved_model_labels in zip(
        images, np.load(tmp_path / "labels.npz").values(), strict=True
    ):
        expected = segmenter.predict(image)
        labels, confidence = session.run(["labels", "confidence"], {"images": image[None]})
        assert len(np.unique(expected.labels)) > 1
        assert (saved_model_labels == expected.labels).mean() >= 0.999
        assert (labels[0] == expected.labels).mean() >= 0.999
        assert np.median(np.abs(confidence[0] - expected.probabilities.max(-1))) < 1e-4
    classes = json.loads((tmp_path / "exported/rlseg_classes.json").read_bytes())
    assert classes["names"] == segmenter.class_names
    assert classes["colours"][1] == [128, 0, 0]


@pytest.mark.slow
def test_restarted_watcher_scores_each_retained_checkpoint_once(data, tmp_path):
    run = tmp_path / "run"
    log_path = run / "evaluations.jsonl"
    bindings = (
        *TINY_BINDINGS,
        "MAX_STEPS=100000",
        "CHECKPOINT_EVERY=40",
        "VALIDATE_EVERY=0",
        "ROLLOUT_STEPS=0",
    )
    trainer = start_command("train", *make_train_arguments(data, run, *bindings))
    try:
        watcher = start_command("evaluate", "--run_dir", run, "--watch")
        wait_until(lambda: log_path.exists() and log_path.read_bytes().count(b"\n") >= 2, watcher)
        watcher.kill()
        watcher.communicate()
        previous_line_count = log_path.read_bytes().count(b"\n")
        watcher = start_command("evaluate", "--run_dir", run, "--watch")
        wait_until(lambda: log_path.read_bytes().count(b"\n") > previous_line_count, watcher)
    finally:
        trainer.kill()
        trainer.communicate()
    train_demo(data, run, *bindings, f"MAX_STEPS={list_checkpoint_steps(run)[-1] + 50}")
    wait_for_exit(watcher)
    scored_steps = [line["step"] for line in read_jsonl(log_path)]
    assert len(scored_steps) == len(set(scored_steps))
    assert set(scored_steps) >= set(list_checkpoint_steps(run))
    event_directory = next((run / "tensorboard").glob("evaluate-val-*"))
    assert set(read_event_steps(event_directory)["val/miou"]) >= set(scored_steps)


def test_watcher_skips_a_deleted_checkpoint(trained, tmp_path, caplog):
    segmenter = rlseg.load(shutil.copytree(trained, tmp_path / "run"))
    pairs = segmenter.pairs()
    segmenter.run_directory.checkpoints.get_path(20).unlink()
    assert try_score_checkpoint(segmenter, pairs, 20) is None
    assert "step 20: skipped" in caplog.text
