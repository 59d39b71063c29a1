import gc
import logging
import os
import shutil
import sys

import gin
import pytest
from filelock import FileLock

import rlseg
from tests.helpers import TINY_BINDINGS, train_demo, write_pairs

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
# Compilation takes longer than execution, and these flags halve it. They affect only CPU codegen.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true"
)
# Tiny operations gain nothing from threads, whose spinning slows the other test process.
os.environ["TF_NUM_INTRAOP_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
os.environ["TF2ONNX_CATCH_ERRORS"] = "FALSE"  # avoids a copy of the graph per optimizer pass

# Tests are distributed by file, in order. These start first, so that the workers finish together.
LONGEST_FILES = [
    "test_training.py",
    "test_gpu_settings.py",
    "test_devices.py",
    "test_commands.py",
    "test_large_images.py",
    "test_objective.py",
    "test_format.py",
    "test_parts.py",
    "test_reference.py",
    "test_fit.py",
    "test_export.py",
    "test_distillation.py",
    "test_stages.py",
]


def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path.name, len(ranks)))


def pytest_collection_finish():
    if "tensorflow" in sys.modules:
        set_grappler_enabled(False)
    gc.freeze()  # full collections then skip the objects of the imported modules


def set_grappler_enabled(enabled):
    import tensorflow as tf

    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": not enabled})


def enable_grappler():
    """Optimizes graphs as users' processes do, for tests of numerics and for long runs.

    Other tests skip Grappler, which takes longer than their few steps. Subprocesses always use it.
    """
    set_grappler_enabled(True)
    yield
    set_grappler_enabled(False)


grappler = pytest.fixture(enable_grappler, name="grappler")
module_grappler = pytest.fixture(enable_grappler, scope="module", name="module_grappler")


def create_once(tmp_path_factory, name, create):
    """Returns a directory that `create(directory)` filled, once for all xdist workers."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent
    marker_path = root / f"{name}.complete"
    with FileLock(root / f"{name}.lock"):
        if not marker_path.exists():
            shutil.rmtree(root / name, ignore_errors=True)  # left by a failed attempt
            create(root / name)
            marker_path.touch()
    return root / name


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    os.environ["RLSEG_HOME"] = str(tmp_path_factory.mktemp("home"))


@pytest.fixture(autouse=True)
def fresh_gin(caplog):
    caplog.set_level(logging.INFO, "rlseg")
    gin.clear_config()


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A data set of three colour-coded classes, with varying image sizes and ignored regions."""
    return create_once(tmp_path_factory, "données à", write_dataset)


def write_dataset(root):
    write_pairs(root / "images/train", root / "masks/train", 12)
    write_pairs(root / "images/val", root / "masks/val", 5, seed=1)
    (root / "classes.txt").write_text('ground\n<b>&"é\nsky\n', encoding="utf-8")


@pytest.fixture(scope="session")
def trained(tmp_path_factory, data):
    """A finished run of 40 steps. Tests that modify it must use a copy."""
    settings = "MAX_STEPS=40", "LOG_EVERY=10", "VALIDATE_EVERY=20", "CHECKPOINT_EVERY=10"
    bindings = *TINY_BINDINGS, *settings, "Board.histograms=True"
    run = create_once(tmp_path_factory, "run ü", lambda run: train_demo(data, run, *bindings))
    # Each worker has a copy, because evaluate writes its reports into the run.
    return shutil.copytree(run, tmp_path_factory.mktemp("runs") / run.name)


@pytest.fixture(scope="session")
def trained_segmenter(trained):
    """`trained` with its stored settings, shared so that its network is traced once."""
    return rlseg.load(trained)
