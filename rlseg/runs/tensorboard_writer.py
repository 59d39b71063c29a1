"""Writes a run's TensorBoard summaries."""

import io
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gin
import tensorflow as tf
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.custom_scalar import layout_pb2
from tensorboard.plugins.custom_scalar import summary as custom_scalars
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb

from rlseg.data.pairs import escape_non_utf8
from rlseg.runs.events import EventWriter

_CHARTS = {
    "mIoU by rollout step": r"^miou/(step_\d+|pretrained)$",
    "IoU by class": r"^class_iou/",
}


@gin.configurable("Board", denylist=["output_directory"])
class TensorBoardWriter:
    """Writes scalars, images, histograms and the configuration to an event file.

    Args:
        output_directory: The run's TensorBoard directory.
        histograms: Whether each validation also records a histogram of every trainable variable.
    """

    def __init__(self, output_directory: Path, histograms: bool = False) -> None:
        self.writer = EventWriter(output_directory)
        self.histograms = histograms

    def write_config(self, step: int, config: str) -> None:
        """Writes the gin text `config`, and the layout of the custom charts."""
        charts = [
            layout_pb2.Chart(title=title, multiline=layout_pb2.MultilineChartContent(tag=[tags]))
            for title, tags in _CHARTS.items()
        ]
        layout = layout_pb2.Layout(category=[layout_pb2.Category(title="Validation", chart=charts)])
        # Indentation makes it a Markdown code block, so it is not interpreted as markup.
        text = text_pb("config", textwrap.indent(config, "    "))
        self.writer.write(
            step, [text, Summary.FromString(custom_scalars.pb(layout).SerializeToString())]
        )

    def write_hparams(self, step: int, hparams: Mapping[str, bool | float | str]) -> None:
        """Lists the run in the HParams tab, whose metrics are all of its scalars."""
        run_directory = self.writer.path.resolve().parents[1]
        summary = hparams_pb(hparams, trial_id=escape_non_utf8(str(run_directory)))
        self.writer.write(step, [Summary.FromString(summary.SerializeToString())])

    def write_scalars(self, step: int, values: Mapping[str, float | None]) -> None:
        scalars = {tag: float(value) for tag, value in values.items() if value is not None}
        self.writer.write(step, [scalar_pb(tag, value) for tag, value in scalars.items()])

    def write_scores(self, step: int, scores: Mapping[str, Any]) -> None:
        self.write_scalars(
            step,
            {
                "val/miou": scores["miou"],
                "val/pixel_accuracy": scores["pixel_accuracy"],
                "miou/pretrained": scores.get("pretrained_miou"),
                **{f"miou/step_{t}": value for t, value in enumerate(scores["miou_by_step"])},
                **{f"class_iou/{name}": value for name, value in scores["class_iou"].items()},
            },
        )

    def write_snapshot(
        self, step: int, image: Image.Image | None, variables: Mapping[str, tf.Variable]
    ) -> None:
        """Writes the rollout `image` if there is one, and the histograms if they are enabled."""
        histogram_variables = variables if self.histograms else {}
        summaries = [
            histogram_pb(name, variable.numpy()) for name, variable in histogram_variables.items()
        ]
        if image is not None:
            file = io.BytesIO()
            image.save(file, "JPEG", quality=92, subsampling=0)
            encoded_image = Summary.Image(
                width=image.width, height=image.height, encoded_image_string=file.getvalue()
            )
            summaries.append(Summary(value=[Summary.Value(tag="rollout", image=encoded_image)]))
        self.writer.write(step, summaries)
