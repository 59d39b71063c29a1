"""A pretrained network, as a checkpoint reader returns it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import msgspec
import numpy as np

Arrays = dict[str, np.ndarray]


class BackboneSpec(msgspec.Struct, frozen=True, kw_only=True, tag_field="kind"):
    """The architecture of a checkpoint. run.json stores it, so a run needs the file only to train.

    Each family subclasses this with a `tag` and its own fields. Both are stored, so keep them stable.

    Attributes:
        family: The checkpoint's origin, for messages and for the weights' fingerprint.
        classifier_width: The hidden width of the checkpoint's classifier, if it has one.
        classes: That classifier's class count.
        is_transformer: Whether an int8 export quantizes matrix products instead of convolutions.
    """

    family: str
    classifier_width: int | None = None
    classes: int | None = None
    is_transformer: ClassVar[bool] = False

    def __str__(self) -> str:
        return f"a {self.family}"


@dataclass(frozen=True)
class Pretrained:
    """A checkpoint's architecture, and its arrays by model variable name."""

    path: Path
    spec: BackboneSpec
    arrays: Arrays
    class_names: list[str] | None = None  # of its classifier, if the file lists them


def hash_arrays(arrays: Arrays) -> str:
    """Returns a short SHA-256 digest of the values of `arrays`, in key order."""
    digest = hashlib.sha256()
    for _, array in sorted(arrays.items()):
        digest.update(array.tobytes())
    return digest.hexdigest()[:12]
