"""Exports an int8 ONNX model, and compares its mIoU with the float32 model's."""

import importlib.util
import json
import logging

import numpy as np

from rlseg.exporters.onnx_model import MISSING_EXTRA_MESSAGE, convert_to_onnx
from rlseg.exporters.serving import ServingFunction
from rlseg.exporters.serving_input import convert_to_model_input
from rlseg.runs.trained_run import TrainedRun
from rlseg.utils.errors import check_argument
from rlseg.utils.logging import suppress_basic_config
from rlseg.utils.sampling import sample_evenly

logger = logging.getLogger(__name__)

MODEL_FILE_NAME = "model_int8.onnx"
SCORES_FILE_NAME = "int8_scores.json"
_CALIBRATION_IMAGE_COUNT = 8
_VALIDATION_IMAGE_COUNT = 200


def build_int8_files(run: TrainedRun, serve: ServingFunction) -> dict[str, bytes]:
    """Returns the contents of the int8 model and of its scores file, by file name."""
    check_argument(
        all(map(importlib.util.find_spec, ("onnxruntime", "onnx_ir"))), MISSING_EXTRA_MESSAGE
    )
    with suppress_basic_config():
        from rlseg.exporters import onnx_evaluation, quantization

    is_transformer = run.model.spec is not None and run.model.spec.is_transformer
    if is_transformer:
        quantization.check_transformer_support()
    reader = run.reader
    pairs = sample_evenly(run.pairs("val"), _VALIDATION_IMAGE_COUNT)
    # Without `onnx_rewrites`: ONNX Runtime aborts if a `Loop` captures a dequantised tensor.
    float32_model = convert_to_onnx(serve, run.classes).SerializeToString()
    if is_transformer:
        int8_model = quantization.quantize_transformer(float32_model)
    else:
        images = (
            reader.read_pair(pair)[0]
            for pair in sample_evenly(run.pairs("train"), _CALIBRATION_IMAGE_COUNT)
        )
        inputs = (convert_to_model_input(reader, np.asarray(image)) for image in images)
        int8_model = quantization.quantize_convolutions(float32_model, inputs)
    int8_miou, float32_miou = (
        onnx_evaluation.compute_onnx_miou(model, pairs, reader)
        for model in (int8_model, float32_model)
    )
    logger.info(
        f"On {len(pairs)} validation images, mIoU is {int8_miou:.2%} in int8 "
        f"and {float32_miou:.2%} in float32."
    )
    scores = {"images": len(pairs), "miou": int8_miou, "float32_miou": float32_miou}
    return {MODEL_FILE_NAME: int8_model, SCORES_FILE_NAME: json.dumps(scores, indent=1).encode()}
