"""Downloads published files on first use."""

import logging
import shutil
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import gin
import pooch

from rlseg.utils.errors import UserError, check_argument
from rlseg.utils.files import create_once

logger = logging.getLogger(__name__)


@gin.configurable
@dataclass(frozen=True)
class Download:
    """A published file.

    Attributes:
        url: The address to download.
        file_name: The name of the local copy.
        terms: The terms of use, which are logged before the download.
        checksum: 'algorithm:hex digits', or None. A prefix of the digits is sufficient.
    """

    url: str
    file_name: str
    terms: str
    checksum: str | None = None

    def fetch(self, directory: Path) -> Path:
        """Returns the file's path in `directory`, and downloads it unless it exists."""
        path = directory / self.file_name
        check_argument(
            not path.exists() or self._matches_checksum(path),
            f"{path} fails its checksum, {self.checksum}. Delete it and rerun the command.",
        )
        create_once(path, lambda temporary_path: self._download(temporary_path, path))
        return path

    def unpack(self, inner_directory: str, destination: Path) -> None:
        """Extracts the zip archive's directory `inner_directory` to `destination`, unless it exists."""
        create_once(
            destination,
            lambda temporary_path: _extract_directory(
                self.fetch(temporary_path.parent), inner_directory, temporary_path
            ),
        )

    def _download(self, temporary_path: Path, path: Path) -> None:
        logger.info(f"Downloading {self.url}\nTerms of use: {self.terms}")
        advice = f"Rerun the command, or download the file manually and save it as {path}"
        downloader = pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), chunk_size=1 << 20)
        try:
            downloader(self.url, str(temporary_path), None)
        except OSError as error:
            reason = error.strerror or type(error).__name__
            raise UserError(f"Could not download {self.url} ({reason}). {advice}") from None
        with temporary_path.open("rb") as file:
            is_html = file.read(64).lstrip().lower().startswith((b"<!doctype", b"<html"))
        check_argument(not is_html, f"{self.url} returned a web page instead of the file. {advice}")
        check_argument(
            self._matches_checksum(temporary_path), f"{self.url} failed its checksum. {advice}"
        )

    def _matches_checksum(self, path: Path) -> bool:
        # Pooch's own check requires the full digest.
        algorithm, _, digits = (self.checksum or "").partition(":")
        return not digits or pooch.file_hash(str(path), algorithm).startswith(digits)


def _extract_directory(archive: Path, inner_directory: str, destination: Path) -> None:
    pooch.get_logger().setLevel("WARNING")
    staging_directory = destination.with_suffix(".unpacked")
    try:
        logger.info(f"Unpacking {archive}")
        files = pooch.Unzip(extract_dir=staging_directory.name)(str(archive), "download", None)
        paths = (Path(file).relative_to(staging_directory) for file in files)
        match = next((p for path in paths for p in path.parents if p.name == inner_directory), None)
        if match is None:
            raise UserError(
                f"{archive} has no directory {inner_directory}. Delete it and rerun the command."
            )
        (staging_directory / match).replace(destination)
    except zipfile.BadZipFile as error:
        raise UserError(
            f"{archive} is damaged ({error}). Delete it and rerun the command."
        ) from None
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
