import subprocess
import sys

import gin
import pytest

import rlseg.configurables  # noqa: F401
from rlseg.configuration.gin_text import parse_settings
from rlseg.configuration.loading import configure, get_macro
from rlseg.data.data_source import DataSource
from rlseg.data.stream import TrainingStream
from rlseg.inference.predictor import InferenceConfig
from rlseg.rl.objective import Objective
from rlseg.training.schedules import Schedule
from rlseg.utils.errors import UserError
from tests.helpers import ROOT, start_command, wait_for_exit


@pytest.mark.parametrize("overlay", [[], ["fast.gin"], ["distill.gin"]])
@pytest.mark.parametrize(
    "name", ["demo", "ade20k", "cityscapes", "pascal_context", "camvid", "custom"]
)
def test_every_shipped_config_builds_and_round_trips(tmp_path, name, overlay):
    configure([f"{name}.gin", *overlay], DATA_DIR=str(tmp_path / "D\\train\\é"))
    built = [
        Schedule(),
        InferenceConfig(),
        TrainingStream([], None).augmentation,
        Objective().reward,
    ]
    saved = gin.config_str()
    (tmp_path / "config.gin").write_text(saved, encoding="utf-8")
    configure([tmp_path / "config.gin"])
    assert parse_settings(gin.config_str()) == parse_settings(saved)
    rebuilt = [InferenceConfig(), TrainingStream([], None).augmentation, Objective().reward]
    assert rebuilt == built[1:]
    assert DataSource().directory == str(tmp_path / "D\\train\\é")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_later_settings_take_precedence_and_includes_are_relative(tmp_path, encoding):
    files = {
        "demo.gin": "include 'demo.gin'\r\nSEED = 1\r\ninclude 'b.gin' # é",
        "b.gin": "SEED = 2\rLOG_EVERY = 3",
    }
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode(encoding))
    configure([tmp_path / "demo.gin"], ["LOG_EVERY=4", "PRECISION=float16"])
    values = [get_macro(name) for name in ("SEED", "LOG_EVERY", "PRECISION", "BATCH_SIZE")]
    assert values == [2, 4, "float16", 4]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("BATCH_SIZ = 4", "Did you mean BATCH_SIZE"),
        ("batch_size = 4", "Did you mean BATCH_SIZE"),
        ("PSPNet.dept = 4", r"(?s)dept.*line 2"),
        ("PSPNet.depth = %DEPHT", "%DEPHT, which is not set"),
        ("PRECISION = “auto”", "line 2.*straight quotes"),
        (r"DATA_DIR = 'D:\train'", "backslash"),
        (r"DATA_DIR = 'C:\Users'", "backslash"),
        ("CROP_SIZE = (3, 4", "never closed|line"),
        ("include 'camvd.gin'", "Did you mean camvid.gin"),
        ("include 'user.gin'", "includes itself"),
    ],
)
def test_config_errors_name_their_cause(tmp_path, line, message):
    (tmp_path / "user.gin").write_text(f"include 'demo.gin'\n{line}\n", encoding="utf-8")
    with pytest.raises(UserError, match=message):
        configure([tmp_path / "user.gin"])


def test_cityscapes_overrides_the_boundary_width():
    configure(["cityscapes.gin"])
    assert InferenceConfig().boundary_width == 0.005


def test_a_user_error_prints_one_line_and_exits_with_status_2(tmp_path):
    arguments = "--gin_file", "demo.gin", "--gin_param", "MAX_STEPS='é'"
    output = wait_for_exit(
        start_command("train", *arguments, cwd=tmp_path, PYTHONIOENCODING="ascii"), status=2
    )
    assert output.startswith("Error: MAX_STEPS")
    assert output.endswith("not 'é'.\n")
    assert output.count("\n") == 1


@pytest.mark.parametrize("name", ["train", "evaluate", "predict", "export", "check_data"])
def test_help_does_not_import_tensorflow(name):
    command = [sys.executable, "-X", "importtime", "-m", f"rlseg.{name}", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    assert "--gin_param" in result.stdout
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "rlseg.cli" in imported_modules
    assert "tensorflow" not in {module.split(".")[0] for module in imported_modules}


def test_keras_is_imported_lazily():
    program = """
import sys, rlseg
rlseg.start_tensorflow()
import tensorflow
assert "keras" not in sys.modules
assert tensorflow.keras.optimizers.SGD(0.5).learning_rate == 0.5
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)
