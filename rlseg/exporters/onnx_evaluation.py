"""Scores an exported ONNX model with ONNX Runtime."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnxruntime

from rlseg.data.pairs import Pair
from rlseg.data.sample_reader import SampleReader
from rlseg.evaluation import metrics
from rlseg.evaluation.evaluator import Evaluator
from rlseg.exporters.serving_input import convert_to_model_input


class _OnnxPredictor:
    """Adapts an exported model to the evaluator."""

    device: str | None = None
    step_count = 0

    def __init__(self, model_bytes: bytes, reader: SampleReader) -> None:
        self._session = onnxruntime.InferenceSession(model_bytes)
        self._reader = reader

    def __call__(self, image: np.ndarray, every_step: bool, window_features: object) -> Any:
        (labels,) = self._session.run(
            ["labels"], {"images": convert_to_model_input(self._reader, image)}
        )
        return SimpleNamespace(labels_by_step=labels)


def compute_onnx_miou(model_bytes: bytes, pairs: Sequence[Pair], reader: SampleReader) -> float:
    evaluator = Evaluator([_OnnxPredictor(model_bytes, reader)], reader)
    return metrics.miou(evaluator.count_confusions(pairs)[-1])
