"""Scores a run's checkpoints against labelled images, or compares several runs."""

import argparse

from rlseg import cli


def build_parser() -> argparse.ArgumentParser:
    parser = cli.create_parser("evaluate", __doc__)
    parser.add_argument(
        "--run_dir",
        type=cli.parse_path,
        nargs="+",
        action="extend",
        required=True,
        help="a trained run's directory, or several to compare",
    )
    parser.add_argument(
        "--checkpoint", default="best", help="best (default), latest, all or a step"
    )
    cli.add_data_dir_flag(parser)
    parser.add_argument("--split", default="val", help="val (default), test, train or a list file")
    parser.add_argument(
        "--watch", action="store_true", help="score checkpoints until training ends"
    )
    cli.add_output_flag(parser, companion="the HTML report", default="in RUN_DIR/reports")
    return parser


def main(options: argparse.Namespace) -> int:
    cli.initialize_tensorflow()
    from rlseg.reports.reporting import evaluate_run_directories

    evaluate_run_directories(
        options.run_dir,
        gin_params=options.gin_param,
        checkpoint=options.checkpoint,
        watch=options.watch,
        data_dir=options.data_dir,
        split=options.split,
        output=options.output,
    )
    return 0


if __name__ == "__main__":
    cli.run_command(main, build_parser())
