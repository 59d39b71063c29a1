"""Messages and progress bars."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler
from pathlib import Path
from typing import Any

from tqdm import tqdm
from tqdm.contrib import DummyTqdmFile

_logger = logging.getLogger("rlseg")


@contextmanager
def _attach_handler(handler: logging.Handler) -> Iterator[None]:
    _logger.addHandler(handler)
    try:
        yield
    finally:
        _logger.removeHandler(handler)
        handler.close()


@contextmanager
def log_to_console() -> Iterator[None]:
    """Prints this package's messages within the context. Outside it, they propagate normally."""
    # `DummyTqdmFile` prints above any progress bar.
    stdout_handler = logging.StreamHandler(DummyTqdmFile(sys.stdout))
    stdout_handler.addFilter(lambda record: record.levelno < logging.ERROR)
    stderr_handler = logging.StreamHandler(DummyTqdmFile(sys.stderr))
    stderr_handler.setLevel(logging.ERROR)
    backlog = MemoryHandler(capacity=0)  # keeps every record until it has a target
    level = _logger.level
    propagate = _logger.propagate
    _logger.setLevel(logging.INFO)
    _logger.propagate = False
    try:
        with (
            _attach_handler(stdout_handler),
            _attach_handler(stderr_handler),
            _attach_handler(backlog),
        ):
            yield
    finally:
        _logger.setLevel(level)
        _logger.propagate = propagate


@contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Appends the messages so far, and those that follow, to a file."""
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    for backlog in [h for h in _logger.handlers if isinstance(h, MemoryHandler)]:
        _logger.removeHandler(backlog)
        backlog.setTarget(handler)
        backlog.close()  # flushes to the target
    with _attach_handler(handler):
        try:
            yield
        except Exception as error:
            handler.handle(logging.makeLogRecord({"msg": f"Error: {error}"}))
            raise


@contextmanager
def suppress_basic_config() -> Iterator[None]:
    """Prevents a library from configuring the root logger when it is imported."""
    handler = logging.NullHandler()  # `basicConfig` does nothing while there is one
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def create_progress_bar(items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """Returns a progress bar that appears only on a terminal, and is erased when it closes."""
    return tqdm(items, **{"disable": None, "leave": False, "dynamic_ncols": True, **options})
