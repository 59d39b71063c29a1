"""Imports TensorFlow, and suppresses its start-up messages."""

import contextlib
import functools
import importlib
import logging
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Iterator

from rlseg.utils.gpu_compatibility import check_gpus

logger = logging.getLogger(__name__)


@functools.cache
def start_tensorflow() -> None:
    """Starts TensorFlow and checks the GPUs. Call it before importing a module that uses it."""
    # Without this, the first command to start allocates all GPU memory.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    # TensorFlow leaves oneDNN off on processors that have only AVX2, where it is also much faster.
    # It reads this only as it is imported.
    if platform.machine().lower() in ("x86_64", "amd64") and "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # With a GPU, warnings are kept: one announces a PTX compilation of up to half an hour.
    level = os.environ.setdefault(
        "TF_CPP_MIN_LOG_LEVEL", "1" if shutil.which("nvidia-smi") else "3"
    )
    with contextlib.nullcontext() if level == "0" else _suppress_stderr(), _defer_keras_import():
        tf = importlib.import_module("tensorflow")
        gpu_details = [
            tf.config.experimental.get_device_details(gpu)
            for gpu in tf.config.list_physical_devices("GPU")
        ]
    if level != "0":
        for name in ("tensorflow", "absl", "huggingface_hub"):
            logging.getLogger(name).setLevel(logging.ERROR)
    if gpu_details:
        check_gpus(gpu_details, tf.sysconfig.get_include())


@contextlib.contextmanager
def _defer_keras_import() -> Iterator[None]:
    """Fails TensorFlow's optional import of Keras, which is slow. `tf.keras` still loads on first use."""
    module = "keras.src.optimizers"
    sys.modules.setdefault(module, None)  # type: ignore[arg-type]
    try:
        yield
    finally:
        if sys.modules[module] is None:
            del sys.modules[module]


@contextlib.contextmanager
def _suppress_stderr() -> Iterator[None]:
    """Discards native stderr output, except the warning about PTX compilation."""
    original_descriptor = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original_descriptor, 2)
            os.close(original_descriptor)
        sink.seek(0)
        for line in sink.read().decode(errors="replace").splitlines():
            if "jit-compiled from PTX" in line:
                logger.warning(line)
