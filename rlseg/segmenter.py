"""The Python interface to a trained run: prediction, evaluation and export."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
from PIL import Image

from rlseg.data.sample_reader import Page
from rlseg.exporters import export
from rlseg.nn.scope import ComputeConfig
from rlseg.reports import reporting
from rlseg.runs.trained_run import TrainedRun
from rlseg.segmentation import Segmentation

ImageLike = str | Path | Image.Image | np.ndarray


class Segmenter(TrainedRun):
    """Segments images with one checkpoint of a run. `rlseg.fit` and `rlseg.load` create it.

    Prediction needs only the run directory, not the data set or the pretrained weights.

    Attributes:
        step: The training step of the loaded checkpoint.
    """

    @property
    def class_names(self) -> list[str]:
        """The class names, ordered by class index."""
        return self.classes.names

    @property
    def class_colours(self) -> np.ndarray:
        """The RGB colour of each class, [class_count, 3]."""
        return self.classes.palette

    @overload
    def predict(self, image: Image.Image | np.ndarray) -> Segmentation: ...

    @overload
    def predict(self, image: str | Path | Sequence[ImageLike]) -> Any: ...

    def predict(self, image: ImageLike | Sequence[ImageLike]) -> Any:
        """Segments one image or a sequence of images.

        Args:
            image: A file path, a Pillow image, an array of shape [height, width] or
                [height, width, bands], or a sequence of these.

        Returns:
            A `Segmentation`. For a sequence, a list with one result per item; for a file with
            several slices, a list with one `Segmentation` per slice.

        Raises:
            UserError: If an image cannot be decoded or has an unsupported format.
        """
        if isinstance(image, str | os.PathLike):
            slices = list(map(self._segment_page, self.reader.read_pages(Path(image))))
            return slices if len(slices) > 1 else slices[0]
        if isinstance(image, Sequence):
            return [self.predict(item) for item in image]
        return self._segment_page(self.reader.read_page(image))

    def evaluate(
        self,
        data_dir: str | Path | None = None,
        split: str | Path = "val",
        output: str | Path | None = None,
    ) -> dict[str, Any]:
        """Scores the loaded checkpoint against labelled images.

        Args:
            data_dir: The data set's directory. Defaults to the run's data set.
            split: "val", "test", "train" or the path of a list file.
            output: A .json path for the report. The HTML report is written to the same directory.
                If None, no file is written.

        Returns:
            The report that the `evaluate` command writes, with keys such as "miou",
            "pixel_accuracy", "class_iou" and "images".

        Raises:
            UserError: If the split is missing or invalid, or `output` cannot hold a report.
        """
        return reporting.evaluate_run(self, data_dir, split, Path(output) if output else None)

    def export(self, output_dir: str | Path, format: str = "saved_model") -> Path:
        """Exports the loaded checkpoint as a model that runs without rlseg.

        Args:
            output_dir: The output directory.
            format: "saved_model", "onnx" or "onnx_int8".

        Returns:
            `output_dir` as a `Path`.

        Raises:
            UserError: If `format` is unknown, its dependencies are missing, or `output_dir` is
                not usable.
        """
        float32_run = TrainedRun(self.run_directory.path, self.gin_params, ComputeConfig())
        float32_run.restore("best" if self.step is None else self.step)
        export.export_run(float32_run, Path(output_dir), format)
        return Path(output_dir)

    def _segment_page(self, page: Page) -> Segmentation:
        return Segmentation(page.rgb, self.predictor(page.rgb), self.classes, page.valid_mask)
