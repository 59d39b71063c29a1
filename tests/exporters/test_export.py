"""Tests exported models, and that an export replaces only earlier exports."""

import fnmatch
import json
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
from PIL import Image

import rlseg
from rlseg.data.image_io.pixels import PixelFormat
from rlseg.data.sample_reader import SampleReader
from rlseg.exporters.serving_input import convert_to_model_input, convert_to_rgb
from rlseg.runs.checkpoints import TrainState
from rlseg.training.callbacks.profiling import ProfilingCallback
from rlseg.utils.memory_files import create_memory_directory, pop_files
from tests.helpers import ROOT, read_file_contents

NO_ROLLOUT_BINDINGS = ["EVAL_ROLLOUT_STEPS=0"]


def list_file_names(directory):
    return {path.name for path in directory.glob("[!.]*")}


def assert_onnx_interface(path, segmenter):
    session = onnxruntime.InferenceSession(path)
    assert [output.name for output in session.get_outputs()] == ["labels", "confidence"]
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["class_names"]) == segmenter.class_names
    assert json.loads(metadata["class_colours"]) == segmenter.class_colours.tolist()


def assert_openvino_matches(path, segmenter):
    sys.modules.setdefault("openvino.tools.ovc", None)  # importing it would start telemetry
    import openvino

    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    image = Image.open(ROOT / "tests/fixtures/format_1/data/images/val/1_0.png")
    for size in ((60, 50), (130, 211)):  # one band, then three with a padded last one
        images = np.stack([image.resize(size), image.rotate(90).resize(size)])
        outputs = model(images)
        for index, expected in enumerate(segmenter.predict(list(images))):
            assert (outputs["labels"][index] == expected.labels).mean() > 0.995
            assert np.abs(outputs["confidence"][index] - expected.confidence).mean() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("run_name", ["format_1/paper", "format_1/fast", "format_2/large"])
def test_openvino_runs_each_architecture(tmp_path, run_name):
    bindings = "PRECISION='float32'", "Protocol.mirror=False"
    segmenter = rlseg.load(ROOT / "tests/fixtures" / run_name, gin_params=bindings)
    assert_openvino_matches(segmenter.export(tmp_path, "onnx") / "model.onnx", segmenter)


def test_export_removes_stale_models_and_preserves_user_files(trained, tmp_path):
    first, second = (rlseg.load(trained, step, NO_ROLLOUT_BINDINGS) for step in (30, 40))
    (tmp_path / "notes.txt").write_text("mine")
    first.export(tmp_path)
    second.export(tmp_path, format="onnx")
    assert list_file_names(tmp_path) == {"model.onnx", "rlseg_classes.json", "notes.txt"}
    assert_onnx_interface(tmp_path / "model.onnx", second)
    assert_openvino_matches(tmp_path / "model.onnx", second)
    first.export(tmp_path)
    assert "model.onnx" not in list_file_names(tmp_path)

    (tmp_path / "saved_model.pb").write_text("user file")
    before = read_file_contents(tmp_path)
    with pytest.raises(rlseg.UserError, match=r"saved_model\.pb"):
        second.export(tmp_path)
    with pytest.raises(rlseg.UserError, match="saved_model or onnx"):
        second.export(tmp_path, format="tflite")
    assert read_file_contents(tmp_path) == before


@pytest.fixture
def windows_glob(monkeypatch):
    """Makes `*` match `/` in `tf.io.gfile.glob`, as `PathMatchSpecW` does on Windows."""
    posix_glob = tf.io.gfile.glob

    def glob(patterns):
        paths = posix_glob([f"ram://{'*/' * depth}*" for depth in range(8)])
        patterns = [patterns] if isinstance(patterns, str) else patterns
        return [path for pattern in patterns for path in fnmatch.filter(sorted({*paths}), pattern)]

    monkeypatch.setattr(tf.io.gfile, "glob", glob)


def test_memory_files_are_read_once_under_windows_glob_rules(windows_glob):
    directory = create_memory_directory()
    expected = {"a.pb": b"1", "variables/b": b"2", "plugins/profile/date/c": b"3"}
    for name, data in expected.items():
        tf.io.write_file(f"{directory}/{name}", data)
    assert f"{directory}/variables/b" in tf.io.gfile.glob(f"{directory}/*")
    assert pop_files(directory) == expected
    assert pop_files(directory) == {}


def test_profiler_writes_its_trace_under_windows_glob_rules(windows_glob, tmp_path):
    callback = ProfilingCallback(tmp_path, (1, 1))
    callback.on_step_begin(TrainState(step=0), 0)
    tf.ones(2).numpy()
    callback.on_step_end(TrainState(step=1), None)
    assert list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))


def test_transformer_int8_export_names_the_required_onnxruntime(tmp_path, monkeypatch):
    monkeypatch.setattr(onnxruntime, "__version__", "1.23.2")
    segmenter = rlseg.load(ROOT / "tests/fixtures/format_1/fast")
    with pytest.raises(rlseg.UserError, match=r"onnxruntime 1\.24\.1.*1\.23\.2 is installed"):
        segmenter.export(tmp_path, "onnx_int8")


@pytest.mark.usefixtures("windows_glob")
def test_saved_model_is_written_to_an_in_memory_path(trained, tmp_path, monkeypatch):
    """On Windows TensorFlow fails on non-ASCII paths, and %TEMP% contains the user name."""
    saved_paths = []
    save = tf.saved_model.save
    monkeypatch.setattr(tf.saved_model, "save", lambda *a: saved_paths.append(a[1]) or save(*a))
    segmenter = rlseg.load(trained, gin_params=NO_ROLLOUT_BINDINGS)
    directory = segmenter.export(tmp_path / "José")
    assert [(path[:6], path.isascii()) for path in saved_paths] == [("ram://", True)]
    image = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    labels = tf.saved_model.load(str(directory.rename(tmp_path / "plain")))(image[None])["labels"]
    assert (labels[0].numpy() == segmenter.predict(image).labels).mean() > 0.99


def test_int8_export_reports_its_measured_miou(trained, tmp_path):
    segmenter = rlseg.load(trained, gin_params=NO_ROLLOUT_BINDINGS)
    segmenter.export(tmp_path, "onnx_int8")
    scores = json.loads((tmp_path / "int8_scores.json").read_bytes())
    assert scores["float32_miou"] == pytest.approx(segmenter.evaluate()["miou"], abs=1e-3)
    assert scores["miou"] == pytest.approx(scores["float32_miou"], abs=0.03)
    assert "QuantizeLinear" in {
        node.op_type for node in onnx.load(tmp_path / "model_int8.onnx").graph.node
    }
    assert_onnx_interface(tmp_path / "model_int8.onnx", segmenter)
    rlseg.load(trained, 30, NO_ROLLOUT_BINDINGS).export(tmp_path)
    assert not list_file_names(tmp_path) & {"model_int8.onnx", "int8_scores.json"}


@pytest.mark.parametrize(
    "pixels",
    [PixelFormat(), PixelFormat((4, 1, 2)), PixelFormat((2,), (-5, 900)), PixelFormat((), (0, 1))],
)
def test_model_input_conversion_round_trips(pixels):
    reader = SampleReader(None, pixels)
    rng = np.random.default_rng(0)
    rgb = rng.integers(0, 256, (4, 5, 5), np.uint8)[..., pixels.get_channel_indices(5)]
    np.testing.assert_array_equal(
        convert_to_rgb(reader, tf.constant(convert_to_model_input(reader, rgb)))[0], rgb
    )
