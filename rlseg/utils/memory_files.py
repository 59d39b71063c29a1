"""In-memory directories for TensorFlow, which cannot write to a non-ASCII path on Windows."""

import uuid

import tensorflow as tf


def create_memory_directory() -> str:
    return f"ram://{uuid.uuid4().hex}"


def pop_files(directory: str) -> dict[str, bytes]:
    """Deletes the files in an in-memory `directory`, and returns their contents by relative path."""
    files = {}
    patterns = [f"{directory}/{'*/' * depth}*" for depth in range(5)]
    # On Windows `*` also matches `/`, so several patterns match the same path.
    for path in sorted(set(tf.io.gfile.glob(patterns))):
        if not tf.io.gfile.isdir(path):
            with tf.io.gfile.GFile(path, "rb") as file:
                files[path.removeprefix(f"{directory}/")] = file.read()
            tf.io.gfile.remove(path)
    return files
