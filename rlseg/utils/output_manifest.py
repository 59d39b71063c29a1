"""The manifest distinguishes unmodified rlseg outputs from all other files in a directory."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from rlseg.utils.files import hash_file

MANIFEST_NAME = ".rlseg-written"
_HASH_LENGTH = 16


class FileRecord(NamedTuple):
    """One version of an output file. `source` is one word that identifies what it was made from."""

    path: Path
    content_hash: str
    source: str = ""


class OutputManifest:
    """Records each file written under `directory`, in an append-only hidden file there.

    A line holds the hash of a relative path, the hash of the contents, and the sources. Metadata
    inside the outputs could not replace it, because image editors preserve metadata.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._path = directory / MANIFEST_NAME
        self._versions: dict[str, dict[str, list[str]]] = {}
        text = self._path.read_text("ascii", "replace") if self._path.exists() else ""
        for fields in map(str.split, text.splitlines()):
            if len(fields) >= 2:
                self._versions.setdefault(fields[0], {})[fields[1]] = fields[2:]

    def has_record(self, path: Path) -> bool:
        """Returns whether rlseg ever wrote a file at `path`."""
        return self._hash_path(path) in self._versions

    def is_unchanged(self, path: Path, source: str = "") -> bool:
        """Returns whether `path` is as rlseg wrote it, and was made from `source` if one is given."""
        versions = self._versions.get(self._hash_path(path), {}).copy()
        expected = {key for key, sources in versions.items() if not source or source in sources}
        return bool(expected) and path.is_file() and hash_contents(path) in expected

    def is_replaceable(self, path: Path, source: str = "") -> bool:
        """Returns whether `path` is absent, or satisfies `is_unchanged`."""
        return not os.path.lexists(path) or self.is_unchanged(path, source)

    def append(self, records: Iterable[FileRecord]) -> None:
        """Adds the `records` that are new. The caller must hold the directory's lock."""
        lines = []
        for path, content_hash, source in records:
            key = self._hash_path(path)
            versions = self._versions.setdefault(key, {})
            if versions.get(content_hash) != source.split():
                versions[content_hash] = source.split()
                # The newline comes first, to terminate a line that a crash truncated.
                lines.append(f"\n{key} {content_hash} {source}")
        if lines:
            with self._path.open("a", encoding="ascii") as file:
                file.writelines(lines)
                file.flush()
                os.fsync(file.fileno())

    def adopt(self, path: Path, source: str) -> None:
        """Records an output of a version of rlseg that did not list it in a manifest."""
        self.append([FileRecord(path, hash_contents(path), source)])

    def _hash_path(self, path: Path) -> str:
        relative_path = path.relative_to(self.directory).as_posix()
        return hashlib.sha256(os.fsencode(relative_path)).hexdigest()[:_HASH_LENGTH]


def hash_contents(path: Path) -> str:
    """Returns the truncated SHA-256 of a file, as the manifest stores it."""
    return hash_file(path)[:_HASH_LENGTH]
