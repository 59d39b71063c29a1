"""Standard paths, text decoding and atomic writes."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock

from rlseg.utils.errors import UserError

PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# A wheel carries gin/ inside the package; a checkout keeps it beside the package.
IN_CHECKOUT = not (PACKAGE_DIRECTORY / "configs").is_dir()
SHIPPED_CONFIGS = PACKAGE_DIRECTORY.parent / "gin" if IN_CHECKOUT else PACKAGE_DIRECTORY / "configs"


def get_home_directory() -> Path:
    """Returns the directory that contains datasets/ and weights/."""
    if override := os.environ.get("RLSEG_HOME"):
        return Path(override).expanduser().resolve()
    return PACKAGE_DIRECTORY.parent if IN_CHECKOUT else platformdirs.user_cache_path("rlseg", False)


def read_text(path: Path) -> str:
    """Reads UTF-8 or UTF-16 text, with or without a byte-order mark, and normalizes newlines."""
    try:
        return path.read_text(encoding=json.detect_encoding(path.read_bytes()))
    except UnicodeError:
        raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def hash_file(path: Path) -> str:
    """Returns the SHA-256 of the file's contents, in hexadecimal."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or directory, and renames it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex[:8]}.partial")
    try:
        yield temporary_path
        if temporary_path.is_file():
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


def create_once(path: Path, create: Callable[[Path], object]) -> None:
    """Calls `create` to write `path` atomically unless it exists. Other workers wait for it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if not path.exists():
            with atomic_write(path) as temporary_path:
                create(temporary_path)


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8 atomically. The undecodable bytes of a file name are escaped, as in JSON."""
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")
