"""Selects the images to label next, and writes them for an annotation tool."""

import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlseg.active_learning import ranking
from rlseg.active_learning.labelled_images import LabelledData, load_labelled_data
from rlseg.active_learning.summaries import Embedder, compute_expected_gain
from rlseg.backbones.sources import read_pretrained
from rlseg.configuration import loading
from rlseg.configuration.gin_state import isolate_bindings
from rlseg.data.data_source import DataSource
from rlseg.data.sample_reader import SampleReader
from rlseg.data.statistics import duplicates
from rlseg.data.statistics.inspection import ImageStats, inspect_image
from rlseg.model import Model
from rlseg.nn.precision import resolve_compute_config
from rlseg.outputs.annotations.directory import AnnotationDirectory
from rlseg.outputs.data_guard import check_outside_dataset
from rlseg.outputs.names import InputImage, find_inputs
from rlseg.runs.trained_run import TrainedRun
from rlseg.training.restore import restore_pretrained
from rlseg.utils.errors import UserError, check_argument, check_integer
from rlseg.utils.logging import create_progress_bar
from rlseg.utils.output_directory import OutputDirectory, open_output_directory
from rlseg.utils.output_manifest import OutputManifest, hash_contents

logger = logging.getLogger(__name__)

LISTING_NAME = "suggestions.txt"
SHORTLIST_FACTOR = 4  # diverse candidates that a run predicts for each suggestion
LABELLED_SAMPLE_SIZE = 256  # so that a large dataset does not slow selection from few images
_DUPLICATE_SIMILARITY = 0.9  # of the embeddings of images with similar thumbnails


class _Summary(NamedTuple):
    image: InputImage
    embedding: np.ndarray
    stats: ImageStats


def suggest_images(
    arguments: Sequence[Path],
    count: int,
    output_dir: Path,
    *,
    run: TrainedRun | None = None,
    data_dir: str | None = None,
    annotations: str = "labelme",
    weights: str | None = None,
    gin_params: Sequence[str] = (),
) -> list[Path]:
    """Writes suggestions.txt and copies of the selected images.

    Args:
        arguments: The candidate files, directories and glob patterns.
        count: The maximum number of images to select.
        output_dir: Receives the listing and the copies.
        run: If given, its model ranks the images and pre-annotates them.
        data_dir: The labelled dataset, or None for that of `run`.
        annotations: The annotation format.
        weights: The pretrained weights of custom.gin's backbone, which is used without `run`.
        gin_params: Bindings for that backbone.

    Returns:
        The paths of the images that could not be read.
    """
    check_integer("--count", count, 1)
    check_argument(
        not (run and weights), "--run_dir and --weights are mutually exclusive. Pass only one."
    )
    inputs = find_inputs(arguments, output_dir)
    listing_path = output_dir / LISTING_NAME

    def validate_directory(manifest: OutputManifest) -> None:
        check_outside_dataset(manifest, [image.path for image in inputs])
        check_argument(
            manifest.is_replaceable(listing_path),
            f"{listing_path} has been edited. Choose another --output_dir.",
        )

    with open_output_directory(output_dir, validate_directory) as output:
        class_names = run.classes.names if run else []
        directory = AnnotationDirectory(output.manifest, annotations, class_names, inputs)
        if run:
            model = run.model
            source = run.source
        else:
            model, source = _load_pretrained_model(weights, gin_params)
        labelled = load_labelled_data(data_dir, source, run)
        selected, failed_paths = _select_images(inputs, count, model, labelled, run)
        _write_suggestions(output, directory, selected, labelled.reader, run)
    logger.info(
        f"Listed {len(selected):,} of {len(inputs):,} images in {listing_path}, the most useful first."
    )
    if len(selected) < count:
        logger.info("The others are labelled, unreadable, all nodata or near-duplicates.")
    if run:
        directory.log_summary()
    else:
        logger.info(f"Label the copies in {directory.path}, then pass it to train as --data_dir.")
    return failed_paths


def _select_images(
    inputs: Sequence[InputImage],
    count: int,
    model: Model,
    labelled: LabelledData,
    run: TrainedRun | None,
) -> tuple[list[InputImage], list[Path]]:
    """Returns up to `count` inputs, the most useful first, and the paths that could not be read."""
    reader = labelled.reader
    embed = Embedder(model)
    new_inputs = [image for image in inputs if image.path.resolve() not in labelled.files]
    summaries, failed_paths = _compute_summaries(new_inputs, reader, embed)
    labelled_indices = labelled.find_labelled_indices(
        [summary.image.path for summary in summaries], [summary.stats for summary in summaries]
    )
    candidates = [
        summary for index, summary in enumerate(summaries) if index not in labelled_indices
    ]
    check_argument(
        candidates, "No image is left to suggest: all are labelled already, or unreadable."
    )
    sample = labelled.sample_train_pairs(max(len(summaries), LABELLED_SAMPLE_SIZE))
    labelled_embeddings = [summaries[index].embedding for index in labelled_indices] + [
        embed(np.asarray(reader.read_pair(pair)[0]))
        for pair in create_progress_bar(sample, desc="Reading labelled images", unit="image")
    ]
    shortlist_size = count * SHORTLIST_FACTOR if run else count
    selected = list(
        itertools.islice(_rank_by_diversity(candidates, labelled_embeddings), shortlist_size)
    )
    if run:
        selected = _select_by_gain(run, selected, labelled, count)
    return selected, failed_paths


def _write_suggestions(
    output: OutputDirectory,
    directory: AnnotationDirectory,
    images: Sequence[InputImage],
    reader: SampleReader,
    run: TrainedRun | None,
) -> None:
    """Commits the listing and the copies of `images`, with pre-annotations if there is a `run`."""
    transaction = output.begin_transaction()
    annotations = []
    for image in create_progress_bar(images, desc="Writing", unit="image"):
        rgb, valid_mask = next(reader.read_pages(image.path))
        labels = run.predictor(rgb).labels if run else None
        annotations += directory.stage_image(
            transaction, image, hash_contents(image.path), rgb, labels, valid_mask=valid_mask
        )
    if run:
        directory.stage_index(transaction, annotations)
    lines = (os.fsencode(os.path.abspath(image.path)) + b"\n" for image in images)
    transaction.write(output.path / LISTING_NAME, b"".join(lines))
    output.commit(transaction)


def _load_pretrained_model(
    weights: str | None, gin_params: Sequence[str]
) -> tuple[Model, DataSource]:
    with isolate_bindings():
        loading.configure(["custom.gin"], gin_params, WEIGHTS=weights)
        pretrained = read_pretrained(loading.get_macro("WEIGHTS"))
        model = Model(pretrained.spec, 2, resolve_compute_config())
        source = DataSource()
    restore_pretrained(model, pretrained)
    return model, source


def _compute_summaries(
    images: Sequence[InputImage], reader: SampleReader, embed: Embedder
) -> tuple[list[_Summary], list[Path]]:
    summaries = []
    failed_paths = []
    for image in create_progress_bar(images, desc="Reading", unit="image"):
        try:
            rgb, valid_mask = next(reader.read_pages(image.path))
            if valid_mask is None or valid_mask.any():
                stats = inspect_image(image.path, 0, reader.decoder)
                summaries.append(_Summary(image, embed(rgb), stats))
        except UserError as error:
            logger.error(f"Error: {error}")
            failed_paths.append(image.path)
    return summaries, failed_paths


def _rank_by_diversity(
    summaries: Sequence[_Summary], labelled_embeddings: Sequence[np.ndarray]
) -> Iterator[InputImage]:
    """Yields images by descending coverage gain, and skips near-duplicates of earlier ones."""
    embeddings = ranking.normalise_embeddings(
        np.array([*(summary.embedding for summary in summaries), *labelled_embeddings])
    )
    thumbnails = [summary.stats.thumbnail for summary in summaries]
    groups = duplicates.group_similar_images(thumbnails, [()] * len(thumbnails))
    selected: list[int] = []
    for index in ranking.rank_by_coverage(
        embeddings[: len(summaries)], embeddings[len(summaries) :]
    ):
        similarities = embeddings[selected] @ embeddings[index]
        is_duplicate = (groups[selected] == groups[index]) & (similarities > _DUPLICATE_SIMILARITY)
        copies = duplicates.find_copies(
            [thumbnails[index]], [thumbnails[other] for other in selected]
        )
        if not (is_duplicate.any() or copies):
            selected.append(index)
            yield summaries[index].image


def _select_by_gain(
    run: TrainedRun, images: list[InputImage], labelled: LabelledData, count: int
) -> list[InputImage]:
    gains = []
    for image in create_progress_bar(images, desc="Predicting", unit="image"):
        rgb, valid_mask = next(run.reader.read_pages(image.path))
        gains.append(compute_expected_gain(run.predictor(rgb), len(run.classes), valid_mask))
    order = ranking.rank_by_gain(np.array(gains), labelled.class_areas)
    return [images[index] for index in itertools.islice(order, count)]
