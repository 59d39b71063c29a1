"""Shared command-line flags, console setup and error reporting."""

import argparse
import functools
import gc
import io
import logging
import re
import signal
import sys
from collections.abc import Callable
from pathlib import Path

from rlseg.utils.errors import UserError
from rlseg.utils.logging import log_to_console
from rlseg.utils.tensorflow_setup import start_tensorflow

logger = logging.getLogger(__name__)


def parse_path(text: str) -> Path:
    """Parses a path flag.

    On Windows, "D:\\data\\" arrives as D:\\data" with a trailing quote, and no shell expands ~.
    """
    return Path(text.strip('"')).expanduser()


def parse_absolute_path(text: str) -> str:
    """Parses a path that is stored in the run, and so must not depend on the working directory."""
    return str(parse_path(text).resolve())


def create_parser(command: str, description: str | None) -> argparse.ArgumentParser:
    """Returns a parser with `--gin_param`, which every command accepts."""
    parser = argparse.ArgumentParser(f"python -m rlseg.{command}", description=description)
    parser.add_argument(
        "--gin_param",
        action="append",
        default=[],
        metavar="NAME=value",
        help="a gin binding that overrides the gin files; may be repeated",
    )
    return parser


def add_gin_file_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--gin_file",
        action="append",
        required=True,
        type=parse_path,
        help="a gin file's path, or a shipped file's name (demo.gin, custom.gin, ade20k.gin, ...); "
        "later files override earlier ones",
    )


def add_data_dir_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data_dir", type=parse_absolute_path, help="the data set's directory")


def add_glob_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", metavar="GLOB", help="with --masks: the image files' pattern")
    parser.add_argument("--masks", metavar="GLOB", help="with --images: the mask files' pattern")


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--run_dir", type=parse_path, required=True, help="a trained run's directory"
    )
    parser.add_argument("--checkpoint", default="best", help="best (default), latest or a step")


def add_output_flag(parser: argparse.ArgumentParser, companion: str, default: str) -> None:
    parser.add_argument(
        "--output",
        type=parse_path,
        help=f"the JSON file, with {companion} in the same directory; default: {default}",
    )


@functools.cache
def initialize_tensorflow() -> None:
    """Starts TensorFlow in a command's process. Call it before importing a module that uses it."""
    start_tensorflow()
    # Scanning the imported objects in each full collection, and at exit, takes seconds.
    gc.freeze()


def run_command(main: Callable[[argparse.Namespace], int], parser: argparse.ArgumentParser) -> None:
    """Parses the flags, calls `main` and exits with its status.

    A `UserError` or `OSError` is printed without a traceback and exits with 2. `main` must import
    its heavy dependencies itself, so that --help does not wait for TensorFlow.
    """
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")
    options = parser.parse_args()
    with log_to_console():
        try:
            status = main(options)
        except KeyboardInterrupt as interrupt:
            status = 128 + getattr(interrupt, "signal", signal.SIGINT)
        except (UserError, OSError) as error:
            # Gin appends the chain of configurables that the error passed through.
            logger.error("Error: " + re.split(r"\n\s*In call to configurable", str(error))[0])
            status = 2
    sys.exit(status)
