"""Exports a run as a model that runs without rlseg."""

import hashlib
import json
import logging
from collections.abc import Callable
from pathlib import Path

from rlseg.exporters.directory import write_model_files
from rlseg.exporters.onnx_int8 import build_int8_files
from rlseg.exporters.onnx_model import build_onnx_files
from rlseg.exporters.saved_model import build_saved_model_files
from rlseg.exporters.serving import ServingFunction, build_serving_function
from rlseg.runs.trained_run import TrainedRun
from rlseg.utils.errors import check_argument

logger = logging.getLogger(__name__)

CLASSES_FILE_NAME = "rlseg_classes.json"
FORMATS: dict[str, Callable[[TrainedRun, ServingFunction], dict[str, bytes]]] = {
    "saved_model": lambda run, serve: build_saved_model_files(run.model, serve),
    "onnx": lambda run, serve: build_onnx_files(serve, run.classes),
    "onnx_int8": build_int8_files,
}


def export_run(run: TrainedRun, output_directory: Path, format: str) -> None:
    """Writes the model in `format`. Earlier exports are kept only if they have the same weights."""
    check_argument(format in FORMATS, f"The format must be {' or '.join(FORMATS)}, not {format!r}.")
    check_argument(
        not output_directory.is_file(), f"{output_directory} is a file. Choose a directory."
    )
    model = run.model
    config = run.inference_config
    if config.window or config.mirror or tuple(config.scales) != (1,):
        logger.info(
            "The exported model predicts the full image in one pass: it ignores Protocol.window, "
            "Protocol.mirror and Protocol.scales."
        )
    classes = {"names": run.classes.names, "colours": run.classes.palette.tolist()}
    files = FORMATS[format](run, build_serving_function(model, config, run.reader))
    files[CLASSES_FILE_NAME] = json.dumps(classes, indent=1).encode()

    digest = hashlib.sha256(files[CLASSES_FILE_NAME])
    for _, variable in sorted(model.variables.items()):
        digest.update(variable.numpy().tobytes())
    write_model_files(output_directory, files, digest.hexdigest()[:16])
    logger.info(f"Exported step {run.step} to {output_directory}")
