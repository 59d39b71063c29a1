"""Exports the serving graph as a TensorFlow SavedModel."""

import tensorflow as tf

from rlseg.exporters.serving import ServingFunction
from rlseg.model import Model
from rlseg.utils.memory_files import create_memory_directory, pop_files

FILE_PATTERNS = ("saved_model.pb", "fingerprint.pb", "variables/variables.*")


def build_saved_model_files(model: Model, serve: ServingFunction) -> dict[str, bytes]:
    """Saves to memory, since on Windows TensorFlow cannot write under a path that is not ASCII."""
    module = tf.Module()
    directory = create_memory_directory()
    module.weights = list(model.variables.values())
    module.__call__ = serve
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, directory, serve, options)
    return pop_files(directory)
