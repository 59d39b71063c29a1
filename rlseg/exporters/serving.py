"""Full-image inference as a single graph, for export."""

from typing import Any, TypeAlias

import tensorflow as tf

from rlseg.configuration.gin_state import use_gin_state
from rlseg.data.sample_reader import SampleReader
from rlseg.exporters.serving_input import convert_to_rgb, get_input_spec
from rlseg.inference.predictor import InferenceConfig
from rlseg.inference.sampling import (
    collect_logit_deltas,
    compute_band_height,
    compute_confidence,
    compute_grid_positions,
    compute_labels,
    get_sampling_grid_size,
    resize_images,
    sample_bilinear,
)
from rlseg.model import Model
from rlseg.nn.shapes import ceil_divide, get_shape
from rlseg.parts import Mode
from rlseg.rl.rollout import Rollout

ServingFunction: TypeAlias = Any  # a tf.function with an input signature
OUTPUT_NAMES = ("labels", "confidence")


def build_serving_function(
    model: Model, inference_config: InferenceConfig, reader: SampleReader
) -> ServingFunction:
    """Builds the graph from a batch of images to `labels` and `confidence` for each pixel."""

    def serve(images: tf.Tensor) -> dict[str, tf.Tensor]:
        images = convert_to_rgb(reader, images)
        batch_size, height, width, _ = get_shape(images)
        size = inference_config.compute_input_size(height, width)
        with use_gin_state(model.gin_state):
            rollout = Rollout(model, Mode.INFERENCE)
            context = rollout.compute_context(resize_images(images, *size))
            transitions = rollout.run_steps(context, inference_config.steps)
        if deltas := collect_logit_deltas(transitions):
            logits = context.logits
            deltas = deltas._replace(patch_indices=deltas.patch_indices[-batch_size:])
        else:
            logits = transitions[-1].state.logits if transitions else context.logits
        rows, columns = (
            compute_grid_positions(
                model.geometry, image_length, resized_length, 0, resized_length, grid_length
            )
            for image_length, resized_length, grid_length in zip(
                (height, width), size, get_sampling_grid_size(logits, deltas), strict=True
            )
        )
        # Upsample in row bands, since a large image's full-resolution logits can exceed memory.
        # OpenVINO needs one shape in every iteration, so the last row is repeated as padding.
        band_count = ceil_divide(
            height, compute_band_height(batch_size * width * model.class_count)
        )
        padded_height = band_count * ceil_divide(height, band_count)
        padded_rows = tf.gather(rows, tf.minimum(tf.range(padded_height), height - 1))

        def predict_band(band_rows: tf.Tensor) -> dict[str, tf.Tensor]:
            band_logits = sample_bilinear(logits, band_rows, columns, deltas)
            return {
                "labels": compute_labels(band_logits),
                "confidence": compute_confidence(band_logits),
            }

        def join_bands(bands: tf.Tensor) -> tf.Tensor:
            by_image = tf.transpose(bands, [1, 0, 2, 3])
            return tf.reshape(by_image, [batch_size, padded_height, width])[:, :height]

        bands = tf.map_fn(
            predict_band,
            tf.reshape(padded_rows, [band_count, -1]),
            fn_output_signature={"labels": tf.int32, "confidence": tf.float32},
            parallel_iterations=1,
        )
        return tf.nest.map_structure(join_bands, bands)

    return tf.function(serve, [get_input_spec(reader)], autograph=False)
