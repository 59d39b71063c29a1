"""Handles the files that earlier versions of `predict` left in an output directory."""

import io
import re
from pathlib import Path

from PIL import Image, PngImagePlugin

from rlseg.outputs.names import ANNOTATION_SUBDIRECTORY, IMAGE_SUBDIRECTORIES
from rlseg.utils.output_manifest import OutputManifest

# Before the manifest, each result had a comment with the hashes of its input's path and contents.
_COMMENT = re.compile(r"[0-9a-f]{16} ([0-9a-f]{16})")


def read_source_hash(path: Path) -> str | None:
    """Returns the input's content hash from a result's comment, or None if it has none."""
    try:
        with Image.open(path) as image:
            match = _COMMENT.search(str(image.info.get("comment")))
    except (OSError, Image.DecompressionBombError):
        return None
    return match[1] if match else None


def upgrade_directory(manifest: OutputManifest) -> None:
    """Adds commented results to `manifest`, and deletes the temporary files of killed commands."""
    for name in (*IMAGE_SUBDIRECTORIES, ANNOTATION_SUBDIRECTORY):
        for path in (manifest.directory / name).rglob(f".{'[0-9a-f]' * 8}.partial"):
            path.unlink()
    for name in IMAGE_SUBDIRECTORIES:
        for path in (manifest.directory / name).glob("*.[pj][np]g"):
            source_hash = None if manifest.has_record(path) else read_source_hash(path)
            if source_hash and (path.suffix == ".jpg" or _has_original_encoding(path)):
                manifest.adopt(path, source_hash)


def _has_original_encoding(path: Path) -> bool:
    """Detects a corrected mask: an editor may keep the comment, but encodes the PNG differently."""
    buffer = io.BytesIO()
    metadata = PngImagePlugin.PngInfo()
    try:
        with Image.open(path) as image:
            metadata.add_text("comment", image.info["comment"])
            image.save(buffer, "PNG", pnginfo=metadata, compress_level=3)
    except OSError:
        return False
    return buffer.getvalue() == path.read_bytes()
