"""Predicts many image files, overlapping their reading, inference and writing."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from rlseg.data.sample_reader import Page
from rlseg.inference.prediction import Prediction
from rlseg.outputs import measurements
from rlseg.outputs.annotations.directory import AnnotationDirectory
from rlseg.outputs.annotations.formats import PreAnnotation
from rlseg.outputs.commits import BatchCommitter, StagedResult
from rlseg.outputs.data_guard import check_outside_dataset
from rlseg.outputs.image_writers import (
    SUFFIXES,
    ImageProperties,
    open_image_writer,
    read_georeference,
)
from rlseg.outputs.legacy_outputs import upgrade_directory
from rlseg.outputs.names import (
    IMAGE_SUBDIRECTORIES,
    InputImage,
    StemAllocator,
    append_suffix,
    find_inputs,
)
from rlseg.runs.trained_run import TrainedRun
from rlseg.utils.logging import create_progress_bar
from rlseg.utils.output_directory import OutputDirectory, Transaction, open_output_directory
from rlseg.utils.output_manifest import hash_contents
from rlseg.visualization import drawing

logger = logging.getLogger(__name__)

THREAD_COUNT = 3  # one each for reading, inference and writing
SMALL_IMAGE_PIXELS = 500_000  # smaller images run inference concurrently, which uses idle cores
LARGE_IMAGE_PIXELS = 25_000_000  # no other image is read until an image of this size is staged
# Smaller Pillow blocks stay in per-thread memory arenas, so each thread would retain a large image.
Image.core.set_block_size(2**26)


class _Summary(NamedTuple):
    """One input's entries in the measurement table and in the annotation index."""

    measured: measurements.MaskMeasurements
    annotations: list[PreAnnotation]


def predict_files(
    run: TrainedRun,
    arguments: Sequence[Path],
    output_dir: Path,
    *,
    dataset_masks: bool = False,
    annotations: str | None = None,
) -> list[Path]:
    """Writes the results for image files, directories and glob patterns.

    Args:
        run: The model.
        arguments: The inputs.
        output_dir: Receives the results. After an interrupt, it has those of the finished images.
        dataset_masks: Whether to also write masks with the dataset's original label values.
        annotations: The format of the pre-annotations to write, if any.

    Returns:
        The paths of the images that failed.
    """
    inputs = find_inputs(arguments, output_dir)
    input_paths = [image.path for image in inputs]
    with open_output_directory(
        output_dir, lambda manifest: check_outside_dataset(manifest, input_paths)
    ) as output:
        return _BatchPredictor(run, inputs, output, dataset_masks, annotations).predict_all()


class _BatchPredictor:
    """Stages each image's files on a worker thread, and commits them in input order."""

    def __init__(
        self,
        run: TrainedRun,
        inputs: Sequence[InputImage],
        output: OutputDirectory,
        dataset_masks: bool,
        annotation_format: str | None,
    ) -> None:
        upgrade_directory(output.manifest)
        self._run = run
        self._inputs = inputs
        self._output = output
        self._dataset_masks = dataset_masks
        self._annotations = (
            AnnotationDirectory(output.manifest, annotation_format, run.classes.names, inputs)
            if annotation_format
            else None
        )
        self._table = measurements.MeasurementTable(output.manifest)
        self._committer = BatchCommitter[_Summary](output, self._stage_summaries)
        self._stems = StemAllocator(inputs)
        self._read_lock = threading.Lock()
        self._inference_lock = threading.Lock()
        self._cancelled = threading.Event()

    def predict_all(self) -> list[Path]:
        """Predicts and commits the inputs, and returns the paths of those that failed."""
        # Commits have their own thread, because Ctrl-C interrupts only the main one.
        with ThreadPoolExecutor(1) as commit_thread, ThreadPoolExecutor(THREAD_COUNT) as workers:
            jobs = self._submit_jobs(workers, commit_thread)
            try:
                for job in create_progress_bar(jobs, total=len(self._inputs), unit="image"):
                    job.result()
            finally:
                self._cancelled.set()
                commit_thread.submit(self._committer.finish).result()
                self._log_summary()
        return self._committer.failed_paths

    def _submit_jobs(
        self, workers: ThreadPoolExecutor, commit_thread: ThreadPoolExecutor
    ) -> Iterator[Future[None]]:
        """Yields a job for each input, with at most THREAD_COUNT later ones already submitted."""
        jobs = deque[Future[None]]()
        for image in self._inputs:
            result = StagedResult(image.path, self._output.begin_transaction())
            stem, source_hash = self._allocate_stem(image)
            future = workers.submit(self._stage_image, result.transaction, image, stem, source_hash)
            jobs.append(commit_thread.submit(self._collect_result, result, future))
            if len(jobs) > THREAD_COUNT:
                yield jobs.popleft()
        yield from jobs

    def _collect_result(self, result: StagedResult, future: Future[_Summary]) -> None:
        try:
            summary = future.result()
        except CancelledError:
            return
        except Exception as error:  # no failure of one image stops the others
            self._committer.report_failure(result, error)
        else:
            self._committer.add(result, summary)

    def _allocate_stem(self, image: InputImage) -> tuple[Path, str | None]:
        """Returns a stem that holds no results of other contents, and the input's content hash."""
        try:
            source_hash = hash_contents(image.path)
        except OSError:  # decoding reports the cause
            return image.name, None

        def is_available(stem: Path) -> bool:
            paths = (path for name in IMAGE_SUBDIRECTORIES for path in self._list_paths(name, stem))
            return all(self._output.manifest.is_replaceable(path, source_hash) for path in paths)

        stem = self._stems.allocate(image, is_available)
        if stem.name != image.name.stem:
            logger.info(
                f"The name {image.name.stem} is in use, so the results for {image.path} "
                f"are named {stem}."
            )
        return stem, source_hash

    def _stage_image(
        self, transaction: Transaction, image: InputImage, stem: Path, source_hash: str | None
    ) -> _Summary:
        with ExitStack() as read_lock, ExitStack() as files:
            read_lock.enter_context(self._read_lock)
            pages = self._run.reader.read_pages(image.path)
            first_page = next(pages)
            if source_hash is None:
                raise OSError("the file was unreadable when its content hash was computed")
            is_stack = self._run.reader.decoder.count_slices(image.path) > 1
            height, width, _ = first_page.rgb.shape
            if height * width < LARGE_IMAGE_PIXELS:
                read_lock.close()
            properties = ImageProperties(
                is_stack, max(height, width), read_georeference(image.path)
            )
            rows = []
            annotations = []
            paths: dict[str, Path] = {}
            writers: dict[str, Callable[[Image.Image], None]] = {}
            for slice_number, page in enumerate(itertools.chain([first_page], pages), 1):
                with nullcontext() if height * width < SMALL_IMAGE_PIXELS else self._inference_lock:
                    if self._cancelled.is_set():
                        raise CancelledError
                    prediction = self._run.predictor(page.rgb)
                for name, result in self._draw_results(page, prediction):
                    if name not in writers:
                        suffix = properties.select_suffix(name, result.mode)
                        paths[name] = Path(name, append_suffix(stem, suffix))
                        staging = transaction.stage(self._output.path / paths[name], source_hash)
                        writer = open_image_writer(
                            files.enter_context(staging), suffix, properties.georeference
                        )
                        writers[name] = files.enter_context(writer)
                    writers[name](result)
                del result  # a large overlay and the measurement would not fit in memory together
                if self._annotations:
                    annotations += self._annotations.stage_image(
                        transaction,
                        image,
                        source_hash,
                        page.rgb,
                        prediction.labels,
                        valid_mask=page.valid_mask,
                        slice_number=slice_number if is_stack else None,
                    )
                class_names = self._run.classes.names
                rows.append(
                    list(measurements.measure_classes(prediction, class_names, page.valid_mask))
                )
        for name in writers:
            # The suffix changes when, for example, a world file is added to the input.
            for path in filter(Path.exists, self._list_paths(name, stem)):
                transaction.remove(path)
        return _Summary(
            measurements.format_measurements(rows, image.name, paths["masks"]), annotations
        )

    def _draw_results(
        self, page: Page, prediction: Prediction
    ) -> Iterator[tuple[str, Image.Image]]:
        """Yields each result image with the name of its subdirectory."""
        labels = prediction.labels
        classes = self._run.classes
        yield "masks", drawing.draw_index_mask(labels, classes, page.valid_mask)
        if self._dataset_masks:
            yield "dataset_masks", drawing.draw_native_mask(labels, classes, page.valid_mask)
        if self._run.inference_config.steps:
            uncertain = np.asarray(prediction.uncertain.any(0))
            yield "uncertain", drawing.draw_uncertainty_mask(uncertain, page.valid_mask)
        yield "overlays", drawing.draw_overlay(page.rgb, labels, classes.palette, page.valid_mask)

    def _list_paths(self, subdirectory: str, stem: Path) -> list[Path]:
        return [
            self._output.path / subdirectory / append_suffix(stem, suffix) for suffix in SUFFIXES
        ]

    def _stage_summaries(self, transaction: Transaction, summaries: Sequence[_Summary]) -> None:
        self._table.stage(transaction, [summary.measured for summary in summaries])
        if self._annotations:
            entries = [entry for summary in summaries for entry in summary.annotations]
            self._annotations.stage_index(transaction, entries)

    def _log_summary(self) -> None:
        count = self._committer.committed_count
        logger.info(
            f"Wrote results for {count:,} of {len(self._inputs):,} images to {self._output.path}, "
            f"from step {self._run.step}."
        )
        if count:
            logger.info(f"The area of each class is in {self._table.find_path()}.")
        if count and self._annotations:
            self._annotations.log_summary()
