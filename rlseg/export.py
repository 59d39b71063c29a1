"""Exports a run as a standalone model that accepts uint8 images of any size."""

import argparse

from rlseg import cli


def build_parser() -> argparse.ArgumentParser:
    parser = cli.create_parser("export", __doc__)
    cli.add_run_flags(parser)
    parser.add_argument(
        "--output_dir", type=cli.parse_path, required=True, help="the output directory"
    )
    formats = "saved_model", "onnx", "onnx_int8"
    parser.add_argument(
        "--format", choices=formats, default="saved_model", help="default: saved_model"
    )
    return parser


def main(options: argparse.Namespace) -> int:
    cli.initialize_tensorflow()
    from rlseg import load

    segmenter = load(options.run_dir, options.checkpoint, options.gin_param)
    segmenter.export(options.output_dir, options.format)
    return 0


if __name__ == "__main__":
    cli.run_command(main, build_parser())
