"""Updates an export directory, so that it never holds models of different weights."""

from pathlib import Path

from rlseg.exporters import onnx_int8, onnx_model, saved_model
from rlseg.utils.errors import check_argument, format_list
from rlseg.utils.output_directory import open_output_directory

_MODEL_FILES = (
    onnx_model.MODEL_FILE_NAME,
    onnx_int8.MODEL_FILE_NAME,
    onnx_int8.SCORES_FILE_NAME,
    *saved_model.FILE_PATTERNS,
)


def write_model_files(directory: Path, files: dict[str, bytes], weights_hash: str) -> None:
    """Writes `files` and removes the exports of other weights, in one transaction."""
    with open_output_directory(directory) as output:
        manifest = output.manifest
        stale_paths = [
            path
            for pattern in _MODEL_FILES
            for path in directory.glob(pattern)
            if manifest.has_record(path) and not manifest.is_unchanged(path, weights_hash)
        ]
        targets = {*stale_paths, *(directory / name for name in files)}
        conflicts = sorted(str(path) for path in targets if not manifest.is_replaceable(path))
        check_argument(
            not conflicts,
            "These files were modified, or not written by an export. Move them, or choose another "
            f"--output_dir.{format_list(conflicts)}",
        )
        transaction = output.begin_transaction()
        for name, data in files.items():
            transaction.write(directory / name, data, weights_hash)
        for path in stale_paths:
            transaction.remove(path)
        output.commit(transaction)
