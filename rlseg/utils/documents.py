"""Reads JSON, YAML and XML files with size limits, and reports parse errors as UserError."""

import functools
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError

import defusedxml.ElementTree
import msgspec
import yaml

from rlseg.utils.errors import UserError, check_argument
from rlseg.utils.files import read_text

MAX_BYTES = 2**30  # COCO's own training file has 450 MB
_MAX_YAML_BYTES = 2**20


def read_document(path: Path, max_bytes: int = MAX_BYTES) -> str:
    check_argument(
        path.stat().st_size <= max_bytes,
        f"{path} is over {max_bytes >> 20:,} MB, the limit for such a file. Export the data in parts.",
    )
    return read_text(path)


def read_json(path: Path, schema: Any, text: str | msgspec.Raw | None = None) -> Any:
    """Reads a JSON file, or its `text`, as the type `schema`."""
    try:
        return _get_decoder(schema).decode(text or read_document(path))
    except (msgspec.MsgspecError, RecursionError) as error:
        raise UserError(f"{path} cannot be read ({error}). Fix it, or export it again.") from None


def read_yaml(path: Path) -> Any:
    """Reads every value as text, so that a class named `no` or `1.10` keeps its name."""
    try:
        return yaml.load(read_document(path, _MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{path} cannot be read as YAML: {error}") from None


def read_xml(path: Path) -> Element:
    try:
        return defusedxml.ElementTree.fromstring(read_document(path).lstrip())
    except (ParseError, ValueError) as error:
        raise UserError(f"{path} cannot be read ({error}). Fix it, or export it again.") from None


@functools.cache
def _get_decoder(form: Any) -> msgspec.json.Decoder:
    """Returns a decoder that also accepts quoted numbers, and integers written as floats."""
    return msgspec.json.Decoder(form, strict=False)
