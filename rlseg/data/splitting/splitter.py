"""Divides a data directory into inspected splits, consistently with a run's split record."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rlseg.data.decoding import Decoder
from rlseg.data.sources import discovery
from rlseg.data.sources.label_source import DiscoveryResult
from rlseg.data.sources.path_tokens import SPLIT_ALIASES
from rlseg.data.splitting.examples import Examples
from rlseg.data.splitting.grouping import group_examples
from rlseg.data.splitting.leakage import find_trained_pairs, separate_splits
from rlseg.data.splitting.pair_finder import PairFinder
from rlseg.data.splitting.split_record import SplitRecord
from rlseg.data.splitting.stratification import draw_validation_pairs, list_label_values


@dataclass(frozen=True)
class SplitRequest:
    """The inputs of a `Splitter`.

    Attributes:
        splits: The names of the requested splits.
        finder: Finds the pairs of the data directory.
        decoder: Decodes the files for inspection.
        holdout_fraction: The fraction to validate on, if the data has no validation split.
        group_by: The value of `DataSource.group_by`.
    """

    splits: Sequence[str]
    finder: PairFinder
    decoder: Decoder
    holdout_fraction: float
    group_by: str | None


class Splits(NamedTuple):
    pairing: DiscoveryResult
    examples: Examples
    record: SplitRecord


class Splitter:
    """Splits data by the current rules. A stored run may supply a subclass with its own.

    Args:
        record: The images that the run has trained and validated on. None for a new run.
    """

    def __init__(self, record: SplitRecord | None = None) -> None:
        self.record = record or SplitRecord()

    def split_data(self, request: SplitRequest) -> Splits:
        splits = self.reproduce_splits(request) or self._create_splits(request)
        if not request.finder.external_lists:
            splits.pairing.notes += discovery.describe_unused_files(
                request.finder.directory, splits.pairing
            )
        return splits

    def reproduce_splits(self, request: SplitRequest) -> Splits | None:
        """Returns the run's splits if they need other rules than the current ones, or else None."""
        return None

    def recover_record(self, request: SplitRequest) -> SplitRecord:
        """Returns the record, completed from the data if the run did not store its images."""
        return self.record

    def draw_holdout(self, request: SplitRequest, examples: Examples) -> tuple[Examples, str]:
        """Splits the training examples in two, and returns a description for the user."""
        stats = examples.get_split_stats("train")
        if not stats:
            return examples.with_holdout(set()), "It has no validation split."
        record = self.recover_record(request)
        previous_splits = record.match_splits(stats)[0]
        # In mostly new data, `match_splits` discards matches that are only visual.
        inherited = find_trained_pairs(examples, "train", record.inherited)
        previous_splits |= dict.fromkeys(inherited, "train")
        root = request.finder.directory.root
        grouping = group_examples(root, list_label_values(stats), request.group_by)
        holdout = draw_validation_pairs(stats, request.holdout_fraction, previous_splits, grouping)
        sentences = [
            f"It has no validation split, so {len(holdout):,} of {len(stats):,} are held out."
        ]
        if kept_count := sum(previous_splits.get(pair) == "val" for pair in holdout):
            sentences.append(f"The earlier run held out {kept_count:,} of them too.")
        if holdout and len(previous_splits) < len(stats):
            sentences.append(grouping.description)
        if not holdout:
            sentences.append(
                "An earlier run trained on these images or on others of their groups."
                if previous_splits
                else "One image, stack or group cannot be divided."
            )
        return examples.with_holdout(holdout), " ".join(filter(None, sentences))

    def _create_splits(self, request: SplitRequest) -> Splits:
        directory = request.finder.directory
        requested = set(request.splits)
        pairing = request.finder.find_pairs()
        if pairing is None:
            raise discovery.build_no_pairs_error(directory)
        if requested == {"val"} and list(pairing.splits) == ["test"]:
            pairing.splits["val"] = pairing.splits["test"]
            pairing.problems["val"] = pairing.problems["test"]
        needs_holdout = "val" not in pairing.splits and bool({"train", "val"} & requested)
        is_training = {"train", "val"} <= requested
        required = {*requested, "train"} if needs_holdout else requested
        inspected = [split for split in SPLIT_ALIASES if is_training or split in required]
        examples = Examples.from_pairing(directory.root, pairing, inspected, request.decoder)
        if is_training:
            pairing.notes += separate_splits(examples, self.record.inherited)
            if "test" not in requested:
                examples.drop_split("test")
        if needs_holdout and "train" in examples.splits:
            examples, note = self.draw_holdout(request, examples)
            pairing.notes.append(note)
        record = SplitRecord.from_splits(examples.splits, examples.stats)
        record = dataclasses.replace(record, inherited=self.record.inherited)
        return Splits(pairing, examples, record)


class DescendantSplitter(Splitter):
    """Splits a new run's data so that it is not validated on its ancestors' training images.

    Args:
        ancestors: The splitters of the runs given as --weights and --teacher.
    """

    def __init__(self, ancestors: Sequence[Splitter]) -> None:
        super().__init__()
        self._ancestors = ancestors

    def split_data(self, request: SplitRequest) -> Splits:
        return Splitter(self.recover_record(request)).split_data(request)

    def recover_record(self, request: SplitRequest) -> SplitRecord:
        records = [ancestor.recover_record(request) for ancestor in self._ancestors]
        return SplitRecord.from_ancestors(records)
