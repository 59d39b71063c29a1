"""Detects mask files that change while a command is using them."""

from collections.abc import Sequence
from pathlib import Path

from rlseg.data.pairs import Pair
from rlseg.data.sample_reader import SampleReader
from rlseg.utils.errors import UserError, check_argument, format_list
from rlseg.utils.files import hash_file


class LabelWatcher:
    """Records the digests of the mask files of `pairs`. Annotation files are read only once."""

    def __init__(self, pairs: Sequence[Pair], reader: SampleReader) -> None:
        self._reader = reader
        self._pairs = {
            path: pair
            for pair in pairs
            for path in (pair.drawing.masks if pair.drawing else [pair.mask])
        }
        self._signatures = {path: _read_stat_signature(path) for path in self._pairs}
        self._digests = {path: hash_file(path) for path in self._pairs if path.is_file()}

    def check_unchanged(self) -> None:
        """Raises UserError if a mask has new contents. Readers report the unreadable ones."""
        changed = [str(path) for path in self._pairs if self._has_changed(path)]
        check_argument(
            not changed,
            f"{len(changed):,} mask files have changed since this command started, so its results "
            "would be invalid. Restore them and rerun the command, or start a new run on the new "
            f"labels.{format_list(changed, 3)}",
        )

    def _has_changed(self, path: Path) -> bool:
        signature = _read_stat_signature(path)
        if signature == self._signatures[path]:
            return False
        try:
            if hash_file(path) == self._digests.get(path):
                self._signatures[path] = signature
                return False
            self._reader.read_labels(self._pairs[path])
        except (OSError, UserError):
            return False
        return True


def _read_stat_signature(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
