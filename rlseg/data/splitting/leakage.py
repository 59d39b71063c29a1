"""Keeps the images that a run trains on apart from those that it is scored on."""

from collections.abc import Sequence

from rlseg.data.pairs import Pair
from rlseg.data.splitting.examples import Examples
from rlseg.data.splitting.split_record import RecordedImage, SplitRecord
from rlseg.data.statistics.duplicates import find_duplicates, strip_copy_suffix

OVERFITTING_NOTE = (
    "Validation is the training set itself, so this is an overfitting check: its scores say "
    "nothing about new images."
)


def is_overfitting_check(train: Sequence[RecordedImage], val: Sequence[RecordedImage]) -> bool:
    """Returns whether both splits consist of the same files."""
    return bool(train) and {image.digest for image in train} == {image.digest for image in val}


def match_images(
    trained: Sequence[RecordedImage], scored: Sequence[RecordedImage]
) -> list[tuple[int, int]]:
    """Returns (index in `trained`, index in `scored`) wherever both contain the same image.

    An image is recognised after it is re-saved, resized, flipped or rotated by 90 degrees, and by
    the names that augmentation tools give their copies.
    """
    if not (trained and scored):
        return []
    matches = find_duplicates([x.pixels for x in trained], [x.pixels for x in scored])
    for first, second in ((trained, scored), (scored, trained)):
        by_digest = {image.digest: index for index, image in enumerate(second)}
        by_base_stem = {strip_copy_suffix(image.stem): index for index, image in enumerate(second)}
        for index, image in enumerate(first):
            other = by_digest.get(image.digest)
            if other is None:
                other = by_base_stem.get(strip_copy_suffix(image.stem))
                # Unrelated files in two directories often have equal names.
                if other is None or second[other].stem == image.stem:
                    continue
            matches.append((index, other) if first is trained else (other, index))
    return matches


def find_trained_pairs(
    examples: Examples, split: str, trained: Sequence[RecordedImage]
) -> set[Pair]:
    """Returns the pairs of `split` whose images are in `trained`."""
    pairs = list(examples.get_split_stats(split))
    return {pairs[index] for _, index in match_images(trained, _describe_images(examples, split))}


def separate_splits(examples: Examples, inherited: Sequence[RecordedImage]) -> list[str]:
    """Removes the overlap between trained and scored images, and returns notes for the user.

    Args:
        examples: The splits that the data declares. They are modified in place.
        inherited: The images that the run's ancestors trained on.
    """
    train = _describe_images(examples, "train")
    if is_overfitting_check(train, _describe_images(examples, "val")):
        return [OVERFITTING_NOTE]
    notes = []
    if removed := examples.remove("val", find_trained_pairs(examples, "val", inherited)):
        notes.append(_describe_removal(removed, "validation", "an earlier run trained on them"))
    for split in ("val", "test"):
        pairs = list(examples.get_split_stats("train"))
        matches = match_images(*(_describe_images(examples, name) for name in ("train", split)))
        duplicates = {pairs[index] for index, _ in matches}
        if len(duplicates) < len(pairs):
            removed = examples.remove("train", duplicates)
            split_label = "training"
            reason = f"they are also in {split}"
        else:
            removed = examples.remove(split, find_trained_pairs(examples, split, train))
            split_label = split
            reason = "they are the entire training set"
        if removed:
            notes.append(_describe_removal(removed, split_label, reason))
    return notes


def exclude_trained_images(examples: Examples, split: str, record: SplitRecord) -> list[str]:
    """Removes what a run or its ancestors trained on from `split`, and returns notes for the user."""
    scored = _describe_images(examples, split)
    if all(is_overfitting_check(record.train, images) for images in (record.val, scored)):
        return [OVERFITTING_NOTE]
    removed = examples.remove(split, find_trained_pairs(examples, split, record.trained))
    if not removed:
        return []
    return [_describe_removal(removed, "scoring", "the run or an earlier one trained on them")]


def _describe_images(examples: Examples, split: str) -> list[RecordedImage]:
    return [RecordedImage.from_stats(*item) for item in examples.get_split_stats(split).items()]


def _describe_removal(pairs: Sequence[Pair], split_label: str, reason: str) -> str:
    return f"{len(pairs):,} images are left out of {split_label}, as {reason}, such as {pairs[0].image}."
