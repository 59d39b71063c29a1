"""Exports the serving graph as a float32 ONNX model."""

import importlib.util
import json
from typing import TYPE_CHECKING

from rlseg.data.labels.classes import Classes
from rlseg.exporters.serving import OUTPUT_NAMES, ServingFunction
from rlseg.utils.errors import check_argument

if TYPE_CHECKING:
    import onnx

MODEL_FILE_NAME = "model.onnx"
MISSING_EXTRA_MESSAGE = (
    'ONNX export requires the `onnx` extra. In the rlseg checkout, run `pip install ".[onnx]"`.'
)


def build_onnx_files(serve: ServingFunction, classes: Classes) -> dict[str, bytes]:
    """Returns the float32 ONNX model, in a form that OpenVINO and OpenCV also run."""
    converted = convert_to_onnx(serve, classes)
    from rlseg.exporters import onnx_rewrites  # after the check that onnx is installed

    onnx_rewrites.hoist_loop_invariants(converted.graph)
    onnx_rewrites.expand_matmul_inputs(converted.graph)
    onnx_rewrites.replace_reciprocals(converted.graph)
    return {MODEL_FILE_NAME: converted.SerializeToString()}


def convert_to_onnx(serve: ServingFunction, classes: Classes) -> "onnx.ModelProto":
    """Converts `serve` to ONNX, with the names and colours of `classes` as JSON metadata."""
    check_argument(importlib.util.find_spec("tf2onnx"), MISSING_EXTRA_MESSAGE)
    import onnx
    import tf2onnx

    converted, _ = tf2onnx.convert.from_function(serve, serve.input_signature, opset=17)
    # TensorFlow sorts a dict's outputs alphabetically.
    converted.graph.output.sort(key=lambda output: OUTPUT_NAMES.index(output.name))
    metadata = {"class_names": classes.names, "class_colours": classes.palette.tolist()}
    onnx.helper.set_model_props(converted, {key: json.dumps(metadata[key]) for key in metadata})
    # The converter only logs an operation that it cannot convert, such as one in a custom component.
    onnx.checker.check_model(converted)
    return converted
