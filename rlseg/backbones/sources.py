"""Resolves `--weights`, a path or a name, to a pretrained network."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub
import msgspec
from safetensors import SafetensorError
from safetensors.numpy import load_file

from rlseg.backbones.pretrained import Arrays, Pretrained
from rlseg.backbones.registry import BackboneFamily, FileReader, list_families
from rlseg.utils.downloads import Download
from rlseg.utils.errors import UserError, check_argument, format_suggestion
from rlseg.utils.files import get_home_directory, read_text

logger = logging.getLogger(__name__)

_MODEL_FILE = "model.safetensors"
_SHARD_INDEX_FILE = "model.safetensors.index.json"
_CONFIG_FILE = "config.json"
_READ_ERRORS = (OSError, ValueError, TypeError, IndexError, SafetensorError, msgspec.DecodeError)


def _read_safetensors(path: Path) -> Pretrained:
    return _translate_state(path, load_file(path), {})


def _read_model_directory(directory: Path) -> Pretrained:
    """Reads a Hugging Face snapshot, or the output of `save_pretrained`."""
    if (directory / _MODEL_FILE).is_file():
        file_names = {_MODEL_FILE}
    else:
        check_argument(
            (directory / _SHARD_INDEX_FILE).is_file(),
            f"{directory} has no {_MODEL_FILE}. Download that file, or save the model with "
            "save_pretrained(directory, safe_serialization=True).",
        )
        file_names = set(_read_json(directory / _SHARD_INDEX_FILE)["weight_map"].values())
    state: Arrays = {}
    for file_name in sorted(file_names):
        state |= load_file(directory / file_name)
    config_path = directory / _CONFIG_FILE
    return _translate_state(
        directory, state, _read_json(config_path) if config_path.is_file() else {}
    )


def _read_json(path: Path) -> dict[str, Any]:
    return msgspec.json.decode(read_text(path), type=dict[str, Any])


def _translate_state(path: Path, state: Arrays, config: dict[str, Any]) -> Pretrained:
    translators = (family.translate_state for family in list_families() if family.translate_state)
    return _get_first_match(path, (translate(path, state, config) for translate in translators))


def _get_first_match(path: Path, results: Iterable[Pretrained | None]) -> Pretrained:
    for pretrained in filter(None, results):
        return pretrained
    networks = ", ".join(family.network.__name__ for family in list_families())
    raise UserError(
        f"{path} is not a checkpoint of a registered backbone family ({networks}). "
        "To add a family, see docs/weights.md."
    )


def is_model_directory(path: Path) -> bool:
    """Returns whether `path` is a directory in Hugging Face's model layout."""
    return any((path / name).is_file() for name in (_MODEL_FILE, _SHARD_INDEX_FILE, _CONFIG_FILE))


def _list_readers() -> dict[str, list[FileReader]]:
    """Returns the readers of each file suffix, by priority."""
    readers: dict[str, list[FileReader]] = {}
    for family in list_families():
        for suffix, reader in family.file_readers.items():
            readers.setdefault(suffix, []).append(reader)
    readers.setdefault(".safetensors", []).append(_read_safetensors)
    return readers


def _list_downloads() -> dict[str, Download]:
    families = reversed(list_families())
    return {name: download for family in families for name, download in family.downloads.items()}


def _find_hub_family(name: str) -> BackboneFamily | None:
    families = (f for f in list_families() if f.hub_pattern and re.fullmatch(f.hub_pattern, name))
    return next(families, None)


def is_weights_name(weights: str) -> bool:
    """Returns whether `weights` is a name, from its text alone, so the working directory is irrelevant."""
    is_on_hub = _find_hub_family(weights) and Path(weights).suffix not in _list_readers()
    return bool(weights in _list_downloads() or is_on_hub)


def read_pretrained(weights: str) -> Pretrained:
    """Reads the checkpoint that `weights` refers to, and downloads a named one if necessary.

    Raises:
        UserError: If the checkpoint is missing, corrupt or in an unsupported format.
    """
    path = (
        _fetch_weights(weights)
        if is_weights_name(weights)
        else _get_checkpoint_prefix(Path(weights))
    )
    if is_model_directory(path):
        try:
            return _read_model_directory(path)
        except (*_READ_ERRORS, KeyError, AttributeError) as error:
            raise UserError(f"{path} contains a damaged or incomplete model: {error}") from None
    check_argument(
        path.suffix != ".npy",
        f"{path} is a pickle, which could run code, in one of two indistinguishable layouts. "
        "Use the .h5 file of the same model: --weights keras_pspnet50_ade20k downloads one.",
    )
    is_tensorflow = Path(f"{path}.index").is_file()
    names = _list_downloads()
    check_argument(
        is_tensorflow or path.is_file(),
        f"--weights {weights} is not a file, a run directory or a name."
        f"{format_suggestion(path.name, names)} "
        f"The names are {', '.join(names)}, and ResNets such as timm/resnet18.tv_in1k.",
    )
    readers = _list_readers()
    suffix = ".ckpt" if is_tensorflow else path.suffix.lower()
    check_argument(
        suffix in readers, f"{path} is not one of the checkpoint formats: {', '.join(readers)}."
    )
    try:
        return _get_first_match(path, (read(path) for read in readers[suffix]))
    except _READ_ERRORS as error:
        raise UserError(f"{path} is damaged or is not a {path.suffix} file: {error}") from None


def _get_checkpoint_prefix(path: Path) -> Path:
    """Returns a TensorFlow checkpoint's prefix, given any of its files. Other paths are unchanged."""
    return path.parent / re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path.name)


def _fetch_weights(name: str) -> Path:
    directory = get_home_directory() / "weights"
    stem = name.rpartition("/")[2]
    local_paths = {_get_checkpoint_prefix(path) for path in directory.glob(f"{stem}.*")}
    candidates = sorted(path for path in local_paths if path.suffix in _list_readers())
    if not candidates:
        candidates = sorted(path for path in local_paths if path.suffix == ".npy")
    check_argument(
        len(candidates) < 2,
        f"{directory} contains {' and '.join(path.name for path in candidates)}. "
        "Choose one with --weights.",
    )
    if candidates:
        return candidates[0]
    if download := _list_downloads().get(name):
        return download.fetch(directory)
    return _download_from_hub(name, directory / f"{stem}.safetensors")


def _download_from_hub(name: str, manual_path: Path) -> Path:
    cached = huggingface_hub.try_to_load_from_cache(name, _MODEL_FILE)
    if isinstance(cached, str):
        return Path(cached)

    def download(file_name: str) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(name, file_name))
        except Exception as error:  # the hub's client raises its transport's own errors
            raise UserError(
                f"Could not download {name} ({type(error).__name__}). Check the name, or get "
                f"https://huggingface.co/{name}/resolve/main/model.safetensors and save it as {manual_path}"
            ) from None

    family = _find_hub_family(name)
    if family and family.check_hub_config:
        family.check_hub_config(name, _read_json(download(_CONFIG_FILE)))
    logger.info(f"Downloading {name}\nTerms of use: see https://huggingface.co/{name}")
    return download(_MODEL_FILE)
