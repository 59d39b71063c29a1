"""Audits a data set as training would read it. Exits with 2 if training would reject it."""

import argparse
import io
import logging
from pathlib import Path

from rlseg import cli

logger = logging.getLogger("rlseg")

SHEET_SAMPLE_COUNT = 12


def build_parser() -> argparse.ArgumentParser:
    parser = cli.create_parser("check_data", __doc__)
    cli.add_gin_file_flag(parser)
    cli.add_data_dir_flag(parser)
    cli.add_glob_flags(parser)
    cli.add_output_flag(parser, companion="the contact sheet", default="runs/check_data.json")
    return parser


def main(options: argparse.Namespace) -> int:
    from PIL import Image

    from rlseg.configuration import loading
    from rlseg.data.audit import (
        audit_dataset,
        build_class_fraction_table,
        build_size_table,
        get_scribble_hint,
    )
    from rlseg.data.data_source import DataSource
    from rlseg.data.sources.path_tokens import SPLIT_ALIASES
    from rlseg.data.stream import TrainingStream
    from rlseg.reports.report_files import DATA_CHECK_OUTPUT, SHEET_COLUMN_COUNT
    from rlseg.reports.tables import format_table
    from rlseg.runs.migrations.settings import read_stored_config
    from rlseg.visualization.drawing import colourise_labels, draw_contact_sheet

    output_path = options.output or Path("runs", "check_data.json")
    DATA_CHECK_OUTPUT.validate(output_path)
    macros = {"DATA_DIR": options.data_dir, "IMAGES": options.images, "MASKS": options.masks}
    loading.configure(
        options.gin_file,
        options.gin_param,
        data_only=True,
        read_stored=read_stored_config,
        **macros,
    )
    dataset = DataSource().load(list(SPLIT_ALIASES))
    report = audit_dataset(dataset)
    size_table = format_table(build_size_table(report))
    class_table = format_table(build_class_fraction_table(report))
    logger.info(f"{dataset.description}\n\n{size_table}\n\n{class_table}\n")
    for key, prefix in (("warnings", "Warning"), ("problems", "Problem")):
        for split_report in report.values():
            for message in split_report[key]:
                logger.info(f"{prefix}: {message}")
    if hint := get_scribble_hint(dataset):
        logger.info(hint)
    contact_sheet = io.BytesIO()
    if valid_pairs := dataset.list_valid_pairs("train"):
        stream = TrainingStream(valid_pairs, dataset.reader)
        panels = []
        for image, labels in map(stream.get_view, range(SHEET_SAMPLE_COUNT)):
            panels += [Image.fromarray(image), colourise_labels(labels, dataset.classes)]
        draw_contact_sheet(panels, SHEET_COLUMN_COUNT).save(contact_sheet, "PNG")
    DATA_CHECK_OUTPUT.write(output_path, report, contact_sheet.getvalue() or None)
    logger.info(f"Wrote {output_path}")
    if valid_pairs:
        logger.info(
            f"Wrote {DATA_CHECK_OUTPUT.get_companion_path(output_path)}: training samples and "
            "their masks, with ignored pixels in white"
        )
    required_splits = ["train", "val"] if loading.is_validation_enabled() else ["train"]
    dataset.validate_splits(*required_splits)
    return 0


if __name__ == "__main__":
    cli.run_command(main, build_parser())
