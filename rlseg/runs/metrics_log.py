"""Appends to, reads and truncates a JSON Lines metrics log."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from rlseg.utils.errors import UserError
from rlseg.utils.files import atomic_write, read_text


@dataclass
class _Line:
    """The keys that a run relies on, with their types."""

    step: int
    split: str
    miou: float | None = None
    miou_by_step: list[float] = field(default_factory=list)
    pretrained_miou: float | None = None
    images: int = 1

    def __post_init__(self) -> None:
        if self.split != "train" and not (self.miou is not None and 0 <= self.miou <= 1):
            raise ValueError("it has no mIoU")


def append_line(path: Path, line: dict[str, Any]) -> None:
    with path.open("ab") as file:
        file.write(_encode_line(line))


def read_lines(path: Path) -> list[dict[str, Any]]:
    """Returns the parsed lines, except a last one that a killed process left incomplete."""
    texts = read_text(path).split("\n") if path.exists() else []
    lines = []
    for line_number, text in enumerate(texts, 1):
        try:
            if text.strip():
                line = json.loads(text)
                _encode_line(line)  # rejects values that cannot be serialized again
                msgspec.convert(line, _Line)
                lines.append(line)
        except (ValueError, RecursionError) as error:
            if line_number < len(texts):
                raise UserError(
                    f"{path}, line {line_number} is damaged ({error}). Fix or delete that line."
                ) from None
    return lines


def truncate_lines(path: Path, step: float = float("inf")) -> None:
    """Removes the lines after `step`, and normalizes the encoding so that lines can be appended."""
    contents = b"".join(_encode_line(line) for line in read_lines(path) if line["step"] <= step)
    if path.exists() and path.read_bytes() != contents:
        with atomic_write(path) as temporary_path:
            temporary_path.write_bytes(contents)


def _encode_line(line: dict[str, Any]) -> bytes:
    return json.dumps(line, allow_nan=False).encode() + b"\n"
