"""Segments images, and writes their masks, overlays and measurements."""

import argparse

from rlseg import cli


def build_parser() -> argparse.ArgumentParser:
    parser = cli.create_parser("predict", __doc__)
    cli.add_run_flags(parser)
    parser.add_argument(
        "--output_dir", type=cli.parse_path, required=True, help="the output directory"
    )
    parser.add_argument(
        "--dataset_masks",
        action="store_true",
        help="also write masks with the data set's original label values, for benchmark servers",
    )
    parser.add_argument(
        "--annotations",
        choices=("labelme", "coco", "yolo"),
        help="also write polygon pre-annotations, to correct in an annotation tool and train on",
    )
    parser.add_argument("inputs", nargs="+", type=cli.parse_path, metavar="IMAGE_OR_DIRECTORY")
    return parser


def main(options: argparse.Namespace) -> int:
    cli.initialize_tensorflow()
    from rlseg import load
    from rlseg.outputs.batch import predict_files

    failed_paths = predict_files(
        load(options.run_dir, options.checkpoint, options.gin_param),
        options.inputs,
        options.output_dir,
        dataset_masks=options.dataset_masks,
        annotations=options.annotations,
    )
    return 2 if failed_paths else 0


if __name__ == "__main__":
    cli.run_command(main, build_parser())
