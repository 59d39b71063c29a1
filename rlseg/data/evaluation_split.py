"""Selects the pairs that `evaluate` scores."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path

from rlseg.data.data_source import DataSource
from rlseg.data.dataset import Dataset
from rlseg.data.label_values import IGNORED
from rlseg.data.pairs import Pair
from rlseg.data.sample_reader import SampleReader
from rlseg.data.sources.discovery import expand_glob
from rlseg.data.sources.path_tokens import SPLIT_ALIASES
from rlseg.data.splitting.examples import Examples
from rlseg.data.splitting.leakage import exclude_trained_images
from rlseg.data.splitting.split_record import SplitRecord
from rlseg.data.splitting.splitter import SplitRequest, Splits, Splitter
from rlseg.utils.errors import check_argument

logger = logging.getLogger(__name__)


def select_evaluation_pairs(
    source: DataSource, reader: SampleReader, splitter: Splitter, split: str, data_dir: str | None
) -> list[Pair]:
    """Returns the validated pairs to score. Only "train" includes images that the run trained on.

    Args:
        source: The run's data source.
        reader: The run's sample reader.
        splitter: The run's splitter.
        split: "train", "val", "test" or the path of a list file.
        data_dir: A data directory that replaces the run's.

    Raises:
        UserError: The split is missing or invalid, or the run trained on all of it.
    """
    external_lists = {} if split in SPLIT_ALIASES else {"val": Path(split).resolve()}
    check_argument(
        not external_lists or Path(split).is_file(),
        f"--split {split} is not train, val, test or a list file.",
    )
    split_name = "val" if external_lists else split
    if external_lists and not data_dir and not source.root_directory.is_dir():
        data_dir = str(external_lists[split_name].parent)
    if data_dir:
        source = _relocate_source(source, Path(data_dir), keep_lists=not external_lists)
    dataset = source.load([split_name], reader, _EvaluationSplitter(splitter, external_lists))
    check_argument(
        dataset.splits.get(split_name) != [] or dataset.problems[split_name],
        f"The run, or one that it started from, trained on every image of {split} in "
        f"{source.root_directory}. To score training images, pass --split train.",
    )
    dataset.validate_splits(split_name)
    if data_dir or external_lists:
        _check_foreground_values(dataset, split_name)
    logger.info(dataset.description)
    return dataset.splits[split_name]


def _relocate_source(source: DataSource, root: Path, keep_lists: bool) -> DataSource:
    """Returns `source` at `root`, without the patterns and list files that do not apply there."""
    matches = [expand_glob(root, pattern) for pattern in (source.images, source.masks) if pattern]
    if not all(paths and paths[0].is_relative_to(root) for paths in matches):
        source = dataclasses.replace(source, images=None, masks=None)
    list_paths = [root / name for name in (source.train_list, source.val_list) if name]
    if not (
        keep_lists and all(path.is_file() and path.is_relative_to(root) for path in list_paths)
    ):
        source = dataclasses.replace(source, train_list=None, val_list=None)
    return dataclasses.replace(source, directory=str(root))


class _EvaluationSplitter(Splitter):
    """Removes the images that a run trained on from the one split that is requested.

    Args:
        run_splitter: The splitter of the run that is scored.
        external_lists: By split, a list file that replaces the data directory's pairs.
    """

    def __init__(self, run_splitter: Splitter, external_lists: Mapping[str, Path]) -> None:
        super().__init__(run_splitter.record)
        self._run_splitter = run_splitter
        self._external_lists = external_lists

    def split_data(self, request: SplitRequest) -> Splits:
        finder = dataclasses.replace(request.finder, external_lists=self._external_lists)
        request = dataclasses.replace(request, finder=finder)
        splits = super().split_data(request)
        (split,) = request.splits
        if split != "train":
            record = self.recover_record(request)
            splits.pairing.notes += exclude_trained_images(splits.examples, split, record)
        return splits

    def reproduce_splits(self, request: SplitRequest) -> Splits | None:
        return None if self._external_lists else self._run_splitter.reproduce_splits(request)

    def recover_record(self, request: SplitRequest) -> SplitRecord:
        return self._run_splitter.recover_record(request)

    def draw_holdout(self, request: SplitRequest, examples: Examples) -> tuple[Examples, str]:
        """Selects the run's holdout from the run's data, or every unseen image from other data."""
        record = self.recover_record(request)
        recorded_splits, is_same_dataset = record.match_splits(examples.get_split_stats("train"))
        holdout = {pair for pair, split in recorded_splits.items() if split == "val"}
        trained = recorded_splits.keys() - holdout
        if is_same_dataset and holdout and trained:
            note = "It is the run's data set, so its holdout is scored."
            return examples.with_holdout(holdout), note
        unseen = set(examples.splits["train"]) - trained
        note = "It has no validation split, so all of it is scored"
        if trained:
            note += f", except {len(trained):,} examples that the run trained on"
        if not record.train:
            note += ". The run's training data is missing, so overlap could not be checked"
        return examples.with_holdout(unseen), f"{note}."


def _check_foreground_values(dataset: Dataset, split: str) -> None:
    """Raises UserError if no mask value maps to a foreground class, as when 255 is ignored."""
    counts = [count for pair in dataset.splits[split] for count in dataset.stats[pair].mask.counts]
    values = sorted({count.grey for count in counts if count.name is None})
    labels = set(map(dataset.classes.get_label, counts))
    is_binary = len(values) > 1 and values[0] == 0 and (values[-1] >= 255 or IGNORED not in labels)
    check_argument(
        not is_binary or labels - {0, IGNORED},
        f"These masks contain the values {', '.join(map(str, values[:6]))}, none of which is an object "
        f"for this run. It has {dataset.classes}. Save the masks with the run's values.",
    )
