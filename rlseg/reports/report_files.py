"""The files of the `evaluate` and `check_data` reports."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rlseg.utils.report_output import ReportOutput

logger = logging.getLogger(__name__)

SHEET_COLUMN_COUNT = 6
_SHEET_GAP = 4
_SHEET_BACKGROUND = 0x30
_EVALUATION_KEYS = {"step", "split", "images", "miou", "class_iou", "confusions", "worst_images"}
_DATA_CHECK_KEYS = {"images", "class_pixels", "ignored_pixels", "problems", "warnings"}
# The second marker identifies pages written by rlseg 0.1.
_PAGE_MARKERS = (
    b'<meta name="generator" content="rlseg">',
    b"<h2>Commonest confusions</h2><table>",
)


def _is_evaluation(report: Any) -> bool:
    return report.get("runs", [report])[0].keys() >= _EVALUATION_KEYS


def _is_page(path: Path) -> bool:
    data = path.read_bytes()
    return any(marker in data for marker in _PAGE_MARKERS)


def _is_data_check(report: Any) -> bool:
    return bool(report) and all(split.keys() >= _DATA_CHECK_KEYS for split in report.values())


def _is_contact_sheet(path: Path) -> bool:
    """Recognizes a contact sheet by the gaps between its columns."""
    try:
        with Image.open(path) as image:
            pixels = np.asarray(image)
    except (OSError, Image.DecompressionBombError):
        return False
    stride, remainder = divmod(pixels.shape[1] + _SHEET_GAP, SHEET_COLUMN_COUNT)
    return not remainder and bool(np.all(pixels[:, stride - 1 :: stride] == _SHEET_BACKGROUND))


EVALUATION_OUTPUT = ReportOutput("evaluate", ".html", _is_evaluation, _is_page)
DATA_CHECK_OUTPUT = ReportOutput("check_data", "_samples.png", _is_data_check, _is_contact_sheet)


def validate_report_path(output: Path) -> None:
    """Raises UserError if an evaluation report at `output` would replace another file."""
    EVALUATION_OUTPUT.validate(output)


def write_report(output: Path, report: dict[str, Any], page: str) -> None:
    """Writes `report` as JSON to `output`, and the HTML `page` beside it."""
    EVALUATION_OUTPUT.write(output, report, page.encode(errors="backslashreplace"))
    logger.info(f"\nWrote {output} and {EVALUATION_OUTPUT.get_companion_path(output)}")
