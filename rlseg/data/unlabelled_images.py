"""Finds images without masks, for a teacher to label."""

import functools
import logging
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from rlseg.data.dataset import Dataset
from rlseg.data.decoding import Decoder
from rlseg.data.image_io.images import list_images
from rlseg.data.pairs import Pair, escape_non_utf8
from rlseg.data.splitting.leakage import match_images
from rlseg.data.splitting.split_record import RecordedImage
from rlseg.data.statistics.inspection import compute_file_digest, inspect_image
from rlseg.utils.errors import UserError, check_argument, format_list
from rlseg.utils.logging import create_progress_bar

logger = logging.getLogger(__name__)


class UnlabelledImageFinder:
    """Selects the unlabelled images of a run on `dataset`. A stored run may supply a subclass."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def find_images(self, directory: Path) -> dict[Path, RecordedImage]:
        """Returns the distinct images that are not in the data set, and match no scored image."""
        check_argument(
            directory.is_dir(), f"{directory} is not a directory. Check --unlabelled_dir."
        )
        stats = self.dataset.stats
        paths = self.list_paths(directory)
        test_pairs = self.list_test_pairs()
        label_paths = {path for pair in (*stats, *test_pairs) for path in pair.label_files}
        describe = functools.partial(_describe_image, decoder=self.dataset.reader.decoder)
        with ThreadPoolExecutor() as pool:
            results = list(
                create_progress_bar(pool.map(describe, paths), desc="Checking", total=len(paths))
            )
            test_results = list(pool.map(describe, [pair.image for pair in test_pairs]))
            known_digests = set(pool.map(compute_file_digest, filter(Path.is_file, label_paths)))
        problems = [result for result in results if isinstance(result, str)]
        check_argument(
            not problems, f"Fix or remove these unlabelled images:{format_list(problems)}"
        )
        images = [result for result in results if isinstance(result, RecordedImage)]
        scored = [result for result in test_results if isinstance(result, RecordedImage)]
        known_digests.update(image.digest for image in scored)
        known_digests.update(pair_stats.image.digest for pair_stats in stats.values())
        val_pairs = self.dataset.splits.get("val", [])
        scored += [RecordedImage.from_stats(p, stats[p]) for p in val_pairs if p in stats]
        excluded_indices = self.match_scored_images(images, scored)
        by_digest = {
            image.digest: (path, image)
            for index, (path, image) in enumerate(zip(paths, images, strict=True))
            if image.digest not in known_digests and index not in excluded_indices
        }
        check_argument(
            by_digest,
            f"{directory} contains no images other than the data set's. Check --unlabelled_dir.",
        )
        excluded_count = len(paths) - len(by_digest)
        suffix = f", leaving out {excluded_count:,} copies" if excluded_count else ""
        logger.info(f"  {len(by_digest):,} unlabelled images{suffix}")
        return dict(by_digest.values())

    def list_paths(self, directory: Path) -> list[Path]:
        return list_images(directory)

    def list_test_pairs(self) -> Sequence[Pair]:
        return self.dataset.test_pairs

    def match_scored_images(
        self, images: Sequence[RecordedImage], scored: Sequence[RecordedImage]
    ) -> Collection[int]:
        """Returns the indices of the `images` that duplicate one of `scored`."""
        return {index for index, _ in match_images(images, scored)}


def _describe_image(path: Path, decoder: Decoder) -> RecordedImage | str:
    """Returns the image's record, or the error message if it cannot be read."""
    try:
        return RecordedImage.from_image(
            escape_non_utf8(path.name), inspect_image(path, None, decoder)
        )
    except UserError as error:
        return str(error)
