"""A report is a JSON file and one companion file, which replace only an earlier report."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlseg.utils.errors import check_argument
from rlseg.utils.output_directory import open_output_directory
from rlseg.utils.output_manifest import OutputManifest


@dataclass(frozen=True)
class ReportOutput:
    """Validates and writes the files of one type of report.

    Attributes:
        name: The report type, which the manifest stores as the files' source.
        companion_ending: What replaces `.json` in the companion's name.
        is_report: Recognizes the parsed JSON of a report that no manifest lists.
        is_companion: Recognizes a companion file that no manifest lists.
    """

    name: str
    companion_ending: str
    is_report: Callable[[Any], bool]
    is_companion: Callable[[Path], bool]

    def get_companion_path(self, json_path: Path) -> Path:
        return json_path.with_name(json_path.stem + self.companion_ending)

    def validate(self, json_path: Path) -> None:
        """Raises UserError if writing would replace another file. Call it before the work."""
        check_argument(
            json_path.suffix.lower() == ".json" and not json_path.is_dir(),
            f"--output must name a .json file, not {json_path}.",
        )
        self._find_unrecorded_files(OutputManifest(json_path.parent), json_path)

    def write(self, json_path: Path, report: Any, companion: bytes | None) -> None:
        """Replaces both files together. If `companion` is None, an earlier one is removed."""
        self.validate(json_path)
        text = json.dumps(report, indent=1, ensure_ascii=False, allow_nan=False) + "\n"
        companion_path = self.get_companion_path(json_path)
        with open_output_directory(json_path.parent) as output:
            for path in self._find_unrecorded_files(output.manifest, json_path):
                output.manifest.adopt(path, self.name)
            transaction = output.begin_transaction()
            transaction.write(json_path, text.encode(errors="backslashreplace"), self.name)
            if companion is None:
                transaction.remove(companion_path)
            else:
                transaction.write(companion_path, companion, self.name)
            output.commit(transaction)

    def _find_unrecorded_files(self, manifest: OutputManifest, json_path: Path) -> list[Path]:
        """Returns an earlier report's files that `manifest` lacks, and raises for any other file."""
        recognizers = {
            json_path: self._is_report_file,
            self.get_companion_path(json_path): self.is_companion,
        }
        paths = [path for path in recognizers if not manifest.is_replaceable(path, self.name)]
        for path in paths:
            check_argument(
                not manifest.has_record(path) and path.is_file() and recognizers[path](path),
                f"{path} is not an earlier report, or was modified, and would be replaced. "
                "Move it, or choose another --output.",
            )
        return paths

    def _is_report_file(self, path: Path) -> bool:
        try:
            return self.is_report(json.loads(path.read_bytes()))
        except (ValueError, LookupError, TypeError, AttributeError):
            return False
