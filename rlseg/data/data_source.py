"""The settings that turn a data directory into a validated data set."""

import contextlib
import dataclasses
import glob
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import gin

from rlseg.data.audit import list_split_warnings
from rlseg.data.dataset import Dataset
from rlseg.data.labels.class_tables import find_class_table, read_class_table
from rlseg.data.labels.masks import Colour
from rlseg.data.labels.merging import MergeSetting, build_classes, check_numbered_names, map_values
from rlseg.data.pairs import escape_non_utf8
from rlseg.data.sample_reader import SampleReader
from rlseg.data.sources import discovery
from rlseg.data.sources.label_source import (
    DirectoryListing,
    DiscoveryResult,
    LabelSource,
    PairingError,
)
from rlseg.data.sources.pairing.layouts import Layout
from rlseg.data.sources.pairing.series import build_glob
from rlseg.data.sources.path_tokens import SPLIT_ALIASES
from rlseg.data.splitting.examples import Examples
from rlseg.data.splitting.pair_finder import PairFinder
from rlseg.data.splitting.splitter import SplitRequest, Splitter
from rlseg.data.statistics.class_inference import (
    describe_invalid_values,
    infer_drawing_classes,
    infer_mask_classes,
)
from rlseg.data.statistics.image_format import infer_pixel_format, labels_follow_exif
from rlseg.utils.downloads import Download
from rlseg.utils.errors import UserError, check_argument, format_list
from rlseg.utils.files import get_home_directory
from rlseg.utils.shell import format_command

BUILTIN_TABLE_DIRECTORY = Path(__file__).parent / "tables"
_MAX_SUGGESTIONS = 6


@gin.configurable
@dataclass(frozen=True)
class DataSource:
    """Where the data is and how to read it. docs/data.md has examples.

    Attributes:
        directory: The data directory (--data_dir).
        images: A glob pattern that selects the image files (--images).
        masks: A glob pattern that selects the mask files (--masks).
        folder: The subdirectory of RLSEG_HOME/datasets to use if `directory` is None.
        create: A function that downloads or generates the data directory if it does not exist.
        sources: The label formats to try. None tries all the built-in ones.
        layouts: Fixed directory layouts that replace `sources`.
        train_list: A list file of training pairs, relative to the data directory.
        val_list: A list file of validation pairs, relative to the data directory.
        holdout: The fraction of examples to validate on, if there is no validation split.
        group_by: What the holdout keeps in one split: 'directory', 'image', or a regular
            expression that is searched for in image paths. None infers it.
        table: A built-in class table's name, or a path relative to the data directory. None
            searches for a table, and '' uses none.
        encoding: How masks encode classes: 'index' or 'colour'. None infers it.
        ignore: Mask values, (r, g, b) colours or class names to exclude from losses and scores.
        void: Mask values that are ignored unless the data shows them to be classes.
        merge: Maps a class name, or None for ignored pixels, to the values, ranges, colours or
            class names that it combines.
        bands: The one or three image bands to use, counted from 1.
        value_range: The values of black and white in images of more than 8 bits. None infers them.
        exif: Whether labels follow EXIF rotations, where their size is ambiguous. None infers it.
    """

    directory: str | None = None
    images: str | None = None
    masks: str | None = None
    folder: str | None = None
    create: Callable[[Path], None] | None = None
    sources: Sequence[LabelSource] | None = None
    layouts: Sequence[Layout] | None = None
    train_list: str | None = None
    val_list: str | None = None
    holdout: float = 0.1
    group_by: str | None = None
    table: str | None = None
    encoding: str | None = None
    ignore: Sequence[int | str | Colour] = ()
    void: Sequence[int] = (255, 65535)
    merge: MergeSetting | None = None
    bands: Sequence[int] | None = None
    value_range: tuple[float, float] | None = None
    exif: bool | None = None

    def load(
        self,
        splits: Sequence[str] = ("train", "val"),
        reader: SampleReader | None = None,
        splitter: Splitter | None = None,
    ) -> Dataset:
        """Finds and inspects the splits. Invalid files are listed in `Dataset.problems`.

        Args:
            splits: The names of the splits to load.
            reader: A stored run's reader. By default, one is inferred from the data.
            splitter: Keeps the splits consistent with a stored run's. By default, they are new.
        """
        check_argument(
            0 < self.holdout < 1,
            f"DataSource.holdout must be between 0 and 1, not {self.holdout!r}.",
        )
        root = self._ensure_root_directory()
        # Without a data directory, the patterns' common ancestor may be the file system's root.
        listing = discovery.list_data_directory(
            root, self.images, self.masks, recursive=bool(self.directory)
        )
        list_names = {"train": self.train_list, "val": self.val_list}
        finder = PairFinder(listing, self.sources, self.layouts, list_names)
        decoder = (reader or SampleReader).decoder
        request = SplitRequest(splits, finder, decoder, self.holdout, self.group_by)
        with self._suggest_commands(listing):
            pairing, examples, record = (splitter or Splitter()).split_data(request)
        notes = [f"Read {root} by {pairing.description}.", *pairing.notes]
        reader = reader or self._infer_reader(listing, pairing, examples, notes)
        for pair, stats in examples.stats.items():
            if problem := describe_invalid_values(pair, stats.mask, reader.classes):
                examples.errors[pair] = problem
        problems = {}
        for split, pairs in examples.splits.items():
            errors = [examples.errors[pair] for pair in pairs if pair in examples.errors]
            messages = map(escape_non_utf8, [*pairing.problems[split], *errors])
            problems[split] = list(dict.fromkeys(messages))
        counts = ", ".join(f"{len(pairs):,} {split}" for split, pairs in examples.splits.items())
        notes += [f"{counts} pairs", str(reader.classes)]
        test_pairs = pairing.splits.get("test", [])
        dataset = Dataset(examples.splits, reader, examples.stats, problems, "", record, test_pairs)
        if "val" in pairing.splits and "train" in examples.splits:
            warnings = list(chain.from_iterable(list_split_warnings(dataset).values()))
            if warnings:
                notes.append(f"Warnings:{format_list(warnings, 5)}")
        return dataclasses.replace(dataset, description=escape_non_utf8("\n  ".join(notes)))

    @property
    def root_directory(self) -> Path:
        """The data directory, which may not exist yet."""
        if self.directory is not None:
            return Path(self.directory)
        if self.images and self.masks:
            return discovery.find_common_directory([self.images, self.masks])
        if self.folder is None:
            raise UserError("Pass --data_dir, the directory that contains your images and masks.")
        return get_home_directory() / "datasets" / self.folder

    def _ensure_root_directory(self) -> Path:
        root = self.root_directory
        check_argument(
            not self.directory or root.is_dir(), f"{root} is not a directory. Check --data_dir."
        )
        if not root.exists() and self.create:
            self.create(root)
        check_argument(
            root.is_dir(),
            f"This data set must be downloaded manually (docs/data.md). Put it in {root}, or pass "
            "--data_dir.",
        )
        return root

    @contextlib.contextmanager
    def _suggest_commands(self, listing: DirectoryListing) -> Iterator[None]:
        """Extends a PairingError with a command for each of its selections that loads."""
        try:
            yield
        except PairingError as error:
            selections = error.selections[:_MAX_SUGGESTIONS] if listing.masks is None else ()
            patterns = (tuple(build_glob(listing, paths) for paths in pair) for pair in selections)
            commands = []
            for images, masks in dict.fromkeys(patterns):
                source = DataSource(str(listing.root), images, masks)
                with contextlib.suppress(UserError):
                    dataset = source.load(list(SPLIT_ALIASES))
                    dataset.validate_splits(*dataset.splits.keys() - {"test"})
                    flags = "--data_dir", listing.root, "--images", images, "--masks", masks
                    commands.append(
                        format_command("check_data", "--gin_file", "custom.gin", *flags)
                    )
            if commands:
                raise UserError(f"{error}\nThese selections load:{format_list(commands)}") from None
            raise

    def _infer_reader(
        self,
        listing: DirectoryListing,
        pairing: DiscoveryResult,
        examples: Examples,
        notes: list[str],
    ) -> SampleReader:
        """Infers the classes from train and val, and the pixel format from train. Extends `notes`."""
        train_stats = examples.get_split_stats("train")
        stats = train_stats | examples.get_split_stats("val")
        problems = [*pairing.problems["train"], *examples.errors.values()]
        check_argument(stats, f"{listing.root} has no usable training pair.{format_list(problems)}")
        is_declared = bool(pairing.class_table) and self.table is None
        if is_declared:
            table = pairing.class_table
            class_source = pairing.description
        elif path := self._find_table_file(listing):
            table = read_class_table(path)
            class_source = path.name
        else:
            table = []
            class_source = "the masks"
        masks = {pair: pair_stats.mask for pair, pair_stats in stats.items()}
        ignore = [self.ignore] if isinstance(self.ignore, int | str) else self.ignore
        if any(pair.drawing for pair in stats):
            if pairing.has_typed_names and self.merge is None:
                names = {count.name or "" for mask in masks.values() for count in mask.counts}
                check_numbered_names(names, [entry.name for entry in table])
            builder = infer_drawing_classes(masks, pairing.class_names, table)
        elif is_declared and pairing.value_mapping:
            builder = map_values(table, pairing.value_mapping)
        else:
            notes.append(f"The classes come from {class_source}.")
            builder = infer_mask_classes(
                masks, table, self.encoding, ignore, self.void, bool(self.merge)
            )
        images = [pair_stats.image for pair_stats in (train_stats or stats).values()]
        pixel_format, format_notes = infer_pixel_format(images, self.bands, self.value_range)
        exif = labels_follow_exif(stats) if self.exif is None else bool(self.exif)
        notes += format_notes
        if not exif:
            notes.append("The labels ignore EXIF rotations, so training does too.")
        return SampleReader(build_classes(builder, ignore, self.merge or {}), pixel_format, exif)

    def _find_table_file(self, listing: DirectoryListing) -> Path | None:
        if self.table is None:
            return find_class_table(listing.root, listing.files)
        if not self.table:
            return None
        path = listing.root / self.table
        nested_paths = listing.root.glob(f"*/{glob.escape(Path(self.table).name)}")
        candidates = [BUILTIN_TABLE_DIRECTORY / f"{self.table}.csv", path, *nested_paths]
        return next(filter(Path.is_file, candidates), path)


@gin.configurable(denylist=["destination"])
def download_and_unpack(destination: Path, download: Download) -> None:
    """Creates a data directory from an archive, for use as `DataSource.create`.

    Args:
        destination: The data directory to create.
        download: The archive to download.
    """
    download.unpack(destination.name, destination)
