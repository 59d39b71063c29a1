"""Selects the images to label next. With --run_dir, it also writes pre-annotations for them."""

import argparse

from rlseg import cli


def build_parser() -> argparse.ArgumentParser:
    parser = cli.create_parser("suggest", __doc__)
    parser.add_argument("--count", type=int, required=True, help="the number of images to select")
    parser.add_argument(
        "--output_dir", type=cli.parse_path, required=True, help="the output directory"
    )
    parser.add_argument(
        "--run_dir", type=cli.parse_path, help="a run trained on the existing labels"
    )
    parser.add_argument("--checkpoint", default="best", help="best (default), latest or a step")
    parser.add_argument(
        "--data_dir",
        type=cli.parse_absolute_path,
        help="the existing labelled data; default: the run's data set",
    )
    parser.add_argument(
        "--annotations",
        choices=("labelme", "coco", "yolo"),
        default="labelme",
        help="the format of the pre-annotations; default: labelme",
    )
    parser.add_argument(
        "--weights", help="without --run_dir: DINOv2 weights; default: custom.gin's"
    )
    parser.add_argument("inputs", nargs="+", type=cli.parse_path, metavar="IMAGE_OR_DIRECTORY")
    return parser


def main(options: argparse.Namespace) -> int:
    cli.initialize_tensorflow()
    from rlseg import load
    from rlseg.active_learning.selection import suggest_images

    failed_paths = suggest_images(
        options.inputs,
        options.count,
        options.output_dir,
        run=options.run_dir and load(options.run_dir, options.checkpoint, options.gin_param),
        data_dir=options.data_dir,
        annotations=options.annotations,
        weights=options.weights,
        gin_params=options.gin_param,
    )
    return 2 if failed_paths else 0


if __name__ == "__main__":
    cli.run_command(main, build_parser())
