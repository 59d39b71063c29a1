"""Run directories of every format must open, predict and resume in every later version.

The directories in fixtures/format_* were written once, with the predictions beside them. Never
regenerate them: if the format has to change, add a migration and a fixture of the new format.

reference/resumed_updates.json holds `summarize_updates` of each run after version 0.2.0 resumed it
for one step. It is frozen too.
"""

import inspect
import json
import shutil

import gin
import numpy as np
import pytest

import rlseg
from rlseg.configuration import defaults, gin_text, loading
from rlseg.runs.metadata import FORMAT_VERSION
from rlseg.runs.migrations import settings as migration
from tests.helpers import (
    CHECKPOINTS,
    ROOT,
    call_command,
    list_checkpoint_steps,
    make_gin_flags,
    read_checkpoint_weights,
    read_jsonl,
)

pytestmark = pytest.mark.usefixtures("grappler")

FORMAT_1_DIRECTORY = CHECKPOINTS.parent / "format_1"
PRETRAINED = {
    "format_1/paper": "timm18.safetensors",
    "format_1/fast": "dinov2.safetensors",
    "format_2/large": "dinov2.safetensors",
    "format_2/custom": "dinov2_registers.safetensors",
}
DATA_DIRECTORIES = {"format_2/custom": FORMAT_1_DIRECTORY.parent / "format_2/custom_data"}
EXPECTED_UPDATES = ROOT / "tests/reference/resumed_updates.json"
UPDATE_TOLERANCE = 0.01  # relative to the norm of a variable's update
ROUNDING_TOLERANCE = 1e-6  # absolute
# The softmax cancels this bias, so its update is rounding error that the optimizer has magnified.
UNCOMPARED_VARIABLES = {"classification/keys/bias"}


def summarize_updates(run):
    """Returns the norm and a random projection of each variable's change from step 30 to 31."""
    before = read_checkpoint_weights(run, 30)
    summaries = {}
    for name, array in read_checkpoint_weights(run, 31).items():
        update = np.ravel(array - before.get(name, 0)).astype(np.float64)
        if update.any():
            # RandomState, unlike Generator, gives the same numbers in every NumPy version.
            direction = np.random.RandomState(0).standard_normal(update.size)
            summaries[name] = [np.linalg.norm(update), update @ direction]
    return summaries


def list_wrong_updates(run, name):
    """Returns the variables whose update differs from the one that version 0.2.0 made."""
    expected = json.loads(EXPECTED_UPDATES.read_bytes())[name]
    actual = summarize_updates(run)
    wrong_names = []
    for variable in sorted((expected.keys() | actual.keys()) - UNCOMPARED_VARIABLES):
        summary = expected.get(variable, [0, 0])
        error = np.abs(np.subtract(actual.get(variable, [0, 0]), summary)).max()
        if not error <= UPDATE_TOLERANCE * summary[0] + ROUNDING_TOLERANCE:
            wrong_names.append(variable)
    return wrong_names


def assert_predictions_unchanged(name):
    segmenter = rlseg.load(FORMAT_1_DIRECTORY.parent / name)
    assert segmenter.class_names == ["ground", "wall", "sky"]
    probabilities = segmenter.predict(FORMAT_1_DIRECTORY / "data/images/val/1_0.png").probabilities
    np.testing.assert_allclose(
        probabilities[::4, ::4], np.load(FORMAT_1_DIRECTORY.parent / f"{name}.npy"), atol=1e-3
    )


@pytest.fixture
def changed_defaults(monkeypatch):
    """Changes Python's defaults for some settings that no shipped file binds."""
    loading.configure(["demo.gin"])
    for name, setting, value in [
        ("BaseHead", "dropout", 0.5),
        ("CloserLook", "margin", 2),
        ("SourceLook", "widths", (4, 4, 4)),
        ("PricedPolicy", "width", 4),
        ("PolicyHead", "dropout", 0.5),
        ("PSPNet", "pyramid_width", 4),
    ]:
        function = inspect.unwrap(gin.get_configurable(name).__init__)
        monkeypatch.setitem(function.__kwdefaults__, setting, value)
    assert defaults.get_python_defaults()["CloserLook.margin"] == "2"


@pytest.mark.parametrize("name", PRETRAINED)
def test_stored_runs_predict_the_same_with_changed_defaults(name, changed_defaults):
    assert_predictions_unchanged(name)


@pytest.mark.parametrize("name", PRETRAINED)
def test_stored_runs_resume_with_the_same_update(name, tmp_path, changed_defaults):
    run = shutil.copytree(FORMAT_1_DIRECTORY.parent / name, tmp_path / "run")
    before = read_jsonl(run / "metrics.jsonl")
    data_directory = DATA_DIRECTORIES.get(name, FORMAT_1_DIRECTORY / "data")
    path_flags = "--data_dir", data_directory, "--weights", CHECKPOINTS / PRETRAINED[name]
    bindings = make_gin_flags("MAX_STEPS=31")
    call_command(
        "train", "--gin_file", run / "config.gin", "--run_dir", run, *path_flags, *bindings
    )
    *previous_lines, training, validation = read_jsonl(run / "metrics.jsonl")
    assert previous_lines == before
    assert list_checkpoint_steps(run) == [30, 31]
    assert training["step"] == 31
    assert list_wrong_updates(run, name) == []
    assert validation["miou"] == pytest.approx(before[-1]["miou"], abs=0.05)
    assert json.loads((run / "run.json").read_bytes())["format"] == FORMAT_VERSION


def test_the_original_command_resumes_a_run_after_its_recipe_changes(tmp_path, changed_defaults):
    run = shutil.copytree(FORMAT_1_DIRECTORY / "fast", tmp_path / "run")
    settings = (
        *(
            "BATCH_SIZE=2",
            "CROP_SIZE=48",
            "PRECISION='float32'",
            "MAX_STEPS=30",
            "MAX_MINUTES=None",
        ),
        *("DINOv2.layers=(-1,)", "Schedule.warmup_steps=2"),
        *(
            f"{component}.width=8"
            for component in ("BaseHead", "CloserLook", "DINOv2", "LookPolicy")
        ),
    )
    paths = {"data_dir": FORMAT_1_DIRECTORY / "data", "weights": CHECKPOINTS / "dinov2.safetensors"}
    for _ in range(2):  # as format 1, and then as it has been written again
        segmenter = rlseg.fit(["demo.gin", "fast.gin"], gin_params=settings, run_dir=run, **paths)
        assert (segmenter.step, segmenter.model.classification.margin) == (30, 4)
        assert type(segmenter.model.policy).__name__ == "Format1Policy"


def test_every_setting_has_a_value_for_earlier_runs():
    pinned = gin_text.parse_settings(migration.EARLIER_DEFAULTS_PATH.read_text("utf-8"))
    loading.configure(["custom.gin", migration.EARLIER_DEFAULTS_PATH])
    assert defaults.get_python_defaults().keys() - pinned.keys() == set()


def test_a_newer_format_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": FORMAT_VERSION + 1}), encoding="utf-8")
    with pytest.raises(rlseg.UserError, match="newer rlseg"):
        rlseg.load(tmp_path)
