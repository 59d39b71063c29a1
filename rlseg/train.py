"""Trains a model, or resumes the run that the same command started."""

import argparse

from rlseg import cli


def build_parser() -> argparse.ArgumentParser:
    parser = cli.create_parser("train", __doc__)
    cli.add_gin_file_flag(parser)
    cli.add_data_dir_flag(parser)
    cli.add_glob_flags(parser)
    parser.add_argument(
        "--weights", help="a pretrained network's path or name (docs/weights.md), or another run"
    )
    parser.add_argument(
        "--teacher",
        type=cli.parse_absolute_path,
        help="with distill.gin: the teacher's run directory",
    )
    parser.add_argument(
        "--unlabelled_dir", type=cli.parse_absolute_path, help="images for the teacher to label"
    )
    parser.add_argument(
        "--run_dir", type=cli.parse_path, help="default: runs/<the gin files' names>"
    )
    return parser


def main(options: argparse.Namespace) -> int:
    cli.initialize_tensorflow()
    from rlseg.training.options import TrainOptions
    from rlseg.training.session import train

    flag_values = vars(options).copy()
    gin_files = flag_values.pop("gin_file")
    gin_params = flag_values.pop("gin_param")
    train(TrainOptions(gin_files, gin_params, **flag_values), owns_process=True)
    return 0


if __name__ == "__main__":
    cli.run_command(main, build_parser())
