"""Tests the contents of evaluation reports, and that they overwrite no other file."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import rlseg
from rlseg.data.data_source import DataSource
from rlseg.data.pairs import Pair
from rlseg.evaluation import metrics, scoring
from rlseg.evaluation.gallery import Example
from rlseg.evaluation.image_names import get_display_names
from rlseg.inference.predictor import Predictor
from rlseg.reports import pages, panels, reporting
from rlseg.reports.report_files import validate_report_path
from tests.helpers import call_command, make_gin_flags, read_file_contents, save_image, write_pairs

NO_ROLLOUT_BINDINGS = ["EVAL_ROLLOUT_STEPS=0"]


@pytest.fixture(scope="module")
def segmenter(trained):
    return rlseg.load(trained, gin_params=NO_ROLLOUT_BINDINGS)


def test_api_and_command_reports_are_equal(segmenter, trained, tmp_path):
    segmenter.evaluate(split="train", output=tmp_path / "r.json")
    call_command(
        "evaluate",
        "--run_dir",
        trained,
        "--output",
        tmp_path / "r.json",
        *make_gin_flags(*NO_ROLLOUT_BINDINGS),
    )
    before = read_file_contents(trained)
    written = json.loads((tmp_path / "r.json").read_bytes())
    returned = segmenter.evaluate()
    assert len(written.pop("milliseconds_by_step")) == len(returned.pop("milliseconds_by_step"))
    assert returned == written
    assert read_file_contents(trained) == before
    assert returned["worst_images"] == sorted(returned["image_scores"], key=lambda row: row["miou"])


@pytest.mark.parametrize(
    ("name", "text"),
    [("run.json", None), ("a.json", '{"miou": 1}'), ("a.json", "[1"), ("a.html", "<p>Mine")],
)
def test_only_an_earlier_report_is_replaced(trained, tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode() if text else (trained / name).read_bytes())
    before = read_file_contents(tmp_path)
    output = (tmp_path / name).with_suffix(".json")
    with pytest.raises(rlseg.UserError, match="not an earlier report"):
        # The run does not exist, so this is checked before any work.
        call_command("evaluate", "--run_dir", tmp_path / "none", "--output", output)
    assert read_file_contents(tmp_path) == before


def test_boundary_iou_uses_the_configured_width(trained, data):
    segmenter = rlseg.load(
        trained, gin_params=[*NO_ROLLOUT_BINDINGS, "Protocol.boundary_width=0.1"]
    )
    samples = [segmenter.reader.read_pair(pair) for pair in segmenter.pairs()]
    label_pairs = [(labels, segmenter.predict(image).labels) for image, labels in samples]
    expected, default_iou = (
        metrics.boundary_iou(
            sum(metrics.count_boundary_pixels(*pair, 3, width) for pair in label_pairs)
        )
        for width in (0.1, 0.02)
    )
    assert segmenter.evaluate()["boundary_iou"] == expected != default_iou


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject non-UTF-8 names")
def test_a_mislabelled_image_is_listed_even_under_a_latin_1_name(
    segmenter, data, tmp_path, monkeypatch
):
    root = shutil.copytree(data, tmp_path / "data")
    name = os.fsdecode(b"caf\xe9.png")
    (root / "images/val/1_0.png").rename(root / "images/val" / name)
    mask = np.asarray(Image.open(root / "masks/val/1_0.png"))
    (root / "masks/val/1_0.png").unlink()
    save_image(root / "masks/val" / name, np.where(mask == 2, 0, mask))
    # A model trained for 40 steps has low confidence.
    monkeypatch.setattr(scoring, "LABEL_ERROR_MIN_CONFIDENCE", 0.5)
    report = segmenter.evaluate(data_dir=root, output=tmp_path / "r.json")
    label_error = report["likely_mistakes"][0]
    name = r"caf\xe9.png"
    assert (label_error["name"], label_error["label"], label_error["predicted"]) == (
        name,
        "ground",
        "sky",
    )
    assert report["worst_images"][0]["name"] == name
    assert json.loads((tmp_path / "r.json").read_bytes())["images"] == 5
    assert f"{name}: labelled ground" in (tmp_path / "r.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("colours", "expected"),
    [
        (("0,255,0", "255,0,0"), ["#00ff00", "#ff0000", "#ffffff"]),
        (("128,0,0", "0,128,0"), ["#800000", "#008000", "#ffffff"]),  # equal to the defaults
        (("255,255,255", "0,0,255"), ["#ffffff", "#0000ff", "#ff00ff"]),
        (None, ["#56b4e9", "#e69f00", "#ffffff"]),
    ],
)
def test_panels_use_the_declared_colours(tmp_path, colours, expected):
    write_pairs(tmp_path / "images", tmp_path / "masks", 6)
    if colours:
        table = "background:0,0,0::\ncrop:{}::\nweed:{}::\n".format(*colours)
        (tmp_path / "labelmap.txt").write_text(table)
    else:
        (tmp_path / "classes.txt").write_text("background\ncrop\nweed\n")
    labels = np.array([[0, 1], [2, -1]])
    example = Example(0, {}, np.zeros((2, 2, 3), np.uint8), labels, labels.clip(0)[None], None)
    legend = panels.draw_comparison(example, DataSource(str(tmp_path)).load().classes).legend
    assert legend == list(zip(["crop", "weed", "ignored"], expected, strict=True))


def test_display_names_are_the_shortest_distinguishing_paths():
    expected = {
        ("/d/a/images/x.jpg", None): "a/images/x.jpg",
        ("/d/b/images/x.jpg", None): "b/images/x.jpg",
        ("/d/b/other/x.jpg", None): "other/x.jpg",
        ("/d/b/images/y.jpg", None): "y.jpg",
        ("/d/a/s.tif", 0): "a/s.tif, slice 1",
        ("/d/a/s.tif", 1): "a/s.tif, slice 2",
        ("/d/b/s.tif", 0): "b/s.tif, slice 1",
        ("z.jpg", None): "z.jpg",
        ("a/z.jpg", None): "a/z.jpg",
    }
    pairs = [Pair(Path(path), Path("mask"), page) for path, page in expected]
    assert get_display_names(pairs) == list(expected.values())


def test_reports_distinguish_images_with_the_same_file_name(segmenter, tmp_path):
    for seed, directory in enumerate(("left", "right")):
        for subdirectory in ("images", "masks"):
            (tmp_path / subdirectory / directory).mkdir(parents=True)
        write_pairs(tmp_path / "images", tmp_path / "masks", 1, seed + 7)
        for subdirectory in ("images", "masks"):
            (tmp_path / subdirectory / f"{seed + 7}_0.png").rename(
                tmp_path / subdirectory / directory / "x.png"
            )
    paths = ["left/x.png", "right/x.png"]
    pairs = [Pair(tmp_path / "images" / path, tmp_path / "masks" / path) for path in paths]
    report, evaluation = reporting.build_report(segmenter, pairs, "val")
    assert [row["name"] for row in report["image_scores"]] == paths
    run_page = pages.render_run_page(segmenter, report, evaluation)
    comparison_page = pages.render_comparison_page([segmenter, segmenter], [report, report])
    for page in (run_page, comparison_page):
        assert all(f">{path}</td>" in page for path in paths)


def test_report_adds_at_most_three_predictions(trained, tmp_path, monkeypatch):
    calls = []
    predict = Predictor.__call__
    monkeypatch.setattr(Predictor, "__call__", lambda *a, **k: calls.append(1) or predict(*a, **k))
    segmenter = rlseg.load(trained, gin_params=["EVAL_ROLLOUT_STEPS=1"])
    report = segmenter.evaluate(output=tmp_path / "r.json")
    assert len(calls) <= report["images"] + 3


def test_several_runs_are_compared_on_the_same_images(segmenter, trained, tmp_path, caplog):
    other = shutil.copytree(trained, tmp_path / "<b>$other")
    for path in sorted((other / "checkpoints").glob("*.npz"))[1:]:
        path.unlink()
    flags = (
        "--checkpoint",
        "latest",
        "--output",
        tmp_path / "r.json",
        *make_gin_flags(*NO_ROLLOUT_BINDINGS),
    )
    call_command("evaluate", "--run_dir", other, trained, *flags)
    validate_report_path(tmp_path / "r.json")
    early, late = json.loads((tmp_path / "r.json").read_bytes())["runs"]
    assert (early["step"], late["step"], early["images"], late["images"]) == (20, 40, 5, 5)
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    for text in (caplog.text, page):
        assert f"{100 * early['miou']:.2f}" in text
        assert f"{100 * late['miou']:.2f}" in text
    assert "<b>" not in page
