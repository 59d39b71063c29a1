"""Compares the policy with each fixed rule on one checkpoint: mIoU against refinement cost.

Every validation image is predicted once with all cells refined. A ranking then selects the refined
or the base prediction for each cell, with one threshold for all images, so all rankings are compared
on identical refinements. The oracle ranks by each refinement's true gain. Several runs, such as
seeds, are averaged.

    python -m benchmarks.looks runs/retina --curves looks.png
"""

import argparse
import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from matplotlib import pyplot

import rlseg
from benchmarks.measure import measure_first_and_median

if TYPE_CHECKING:
    from rlseg.segmenter import Segmenter

REFINED_FRACTIONS = np.linspace(0, 1, 1001)
PRINTED_INDICES = (0, 10, 20, 50, 100, 200, 330, 1000)  # into REFINED_FRACTIONS
RULES = ("low_margin", "high_entropy", "class_weighted")
TIMED_RULE_BINDINGS = "Model.policy_head=@FixedRule", "FixedRule.score=@class_weighted"
TIMED_IMAGE_COUNT = 5

ArraysByRanking = dict[str, np.ndarray]


def count_cell_overlaps(
    labels: np.ndarray, predicted: np.ndarray, cell_indices: np.ndarray, class_count: int
) -> np.ndarray:
    """Returns each class's intersection and union within each cell, [cells, 2, class_count]."""
    bin_count = (cell_indices.max() + 1) * class_count
    valid_mask = labels >= 0
    offsets = cell_indices[valid_mask] * class_count
    label_bins = offsets + labels[valid_mask]
    predicted_bins = offsets + predicted[valid_mask]
    intersection, label_counts, predicted_counts = (
        np.bincount(bins, minlength=bin_count).reshape(-1, class_count)
        for bins in (label_bins[label_bins == predicted_bins], label_bins, predicted_bins)
    )
    return np.stack([intersection, label_counts + predicted_counts - intersection], 1)


def compute_miou(overlaps: np.ndarray) -> float:
    """Returns the mIoU in percent, from intersections and unions [2, class_count]."""
    is_present = overlaps[1] > 0
    return 100 * np.mean(overlaps[0, is_present] / overlaps[1, is_present])


def measure_cells(segmenter: "Segmenter") -> tuple[np.ndarray, np.ndarray, ArraysByRanking]:
    """Returns the validation cells' overlaps before and after refinement, and their scores."""
    from rlseg.training.callbacks.calibration import compute_cell_scores

    base_overlaps = []
    refined_overlaps = []
    image_scores = defaultdict(list)
    class_count = len(segmenter.classes)
    for pair in segmenter.pairs():
        image, labels = segmenter.reader.read_pair(pair)
        prediction = segmenter.predictor(np.asarray(image), every_step=True)
        (tile,) = prediction.tiles
        row_offsets = tile.rows.cell_indices[:, None] * tile.actions.shape[2]
        cell_indices = row_offsets + tile.columns.cell_indices
        step_labels = prediction.labels_by_step
        base_overlaps.append(count_cell_overlaps(labels, step_labels[0], cell_indices, class_count))
        refined_overlaps.append(
            count_cell_overlaps(labels, step_labels[-1], cell_indices, class_count)
        )
        view = segmenter.predictor.resize_image(np.asarray(image))
        for name, cell_scores in compute_cell_scores(segmenter.model, view).items():
            image_scores[name].append(cell_scores.numpy().ravel()[: len(base_overlaps[-1])])
    scores = {name: np.concatenate(arrays) for name, arrays in image_scores.items()}
    return np.concatenate(base_overlaps), np.concatenate(refined_overlaps), scores


def compute_curves(run_dir: str) -> ArraysByRanking:
    """Returns each ranking's mIoU at each of `REFINED_FRACTIONS`."""
    segmenter = rlseg.load(run_dir, "latest", ["LOOK_SHARE=1"])
    base_overlaps, refined_overlaps, scores = measure_cells(segmenter)
    deltas = refined_overlaps - base_overlaps
    intersection, union = np.maximum(refined_overlaps.sum(0), 1)
    scores["random"] = np.random.default_rng(0).random(len(deltas))
    # The first-order change of the summed IoUs.
    scores["oracle"] = deltas[:, 0] @ (1 / union) - deltas[:, 1] @ (intersection / union**2)
    cell_counts = np.round(REFINED_FRACTIONS * len(deltas)).astype(int)

    def compute_curve(cell_scores: np.ndarray) -> np.ndarray:
        totals = np.cumsum([base_overlaps.sum(0), *deltas[np.argsort(-cell_scores)]], 0)
        return np.array([compute_miou(total) for total in totals[cell_counts]])

    return {name: compute_curve(scores[name]) for name in ("random", *RULES, "learned", "oracle")}


def measure_milliseconds(run_dir: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the time after the backbone at each of `REFINED_FRACTIONS`, for the policy and a rule.

    Refining a cell costs the same under both, so two parallel lines are fitted to per-image times.
    """
    import tensorflow as tf

    from rlseg.parts import Mode
    from rlseg.rl.rollout import Rollout

    segmenter = rlseg.load(run_dir, "latest")
    step_count = segmenter.inference_config.steps
    pairs = segmenter.pairs()
    pairs = pairs[:: max(len(pairs) // TIMED_IMAGE_COUNT, 1)]
    images = (segmenter.reader.read_image(pair.image) for pair in pairs)
    views = map(segmenter.predictor.resize_image, images)
    inputs = [(view, segmenter.model.encode(view)) for view in views]
    signature = tf.nest.map_structure(
        lambda x: tf.TensorSpec([1, None, None, x.shape[-1]], x.dtype), inputs[0]
    )

    def time_rollouts(*bindings: str) -> Iterator[tuple[float, float]]:
        """Yields each image's refined fraction and milliseconds."""
        model = rlseg.load(run_dir, "latest", bindings).model

        @tf.function(input_signature=signature, autograph=False)
        def run_rollout(view, encoded):
            rollout = Rollout(model, Mode.INFERENCE)
            features = rollout.compute_features(view, encoded)
            return rollout.run_steps(rollout.compute_context(view, features=features), step_count)

        for arguments in inputs:
            refined_fraction = 1 - run_rollout(*arguments)[-1].state.unrefined_mask.numpy().mean()
            _, seconds = measure_first_and_median(functools.partial(run_rollout, *arguments), 3)
            yield refined_fraction, 1000 * seconds

    design_matrix = []
    times = []
    for requested_fraction in (0.02, 0.1, 0.33):
        for is_policy, bindings in enumerate((TIMED_RULE_BINDINGS, ())):
            for fraction, time in time_rollouts(f"LOOK_SHARE={requested_fraction}", *bindings):
                design_matrix.append([1, is_policy, fraction])
                times.append(time)
    fixed_cost, policy_cost, refinement_cost = np.linalg.lstsq(design_matrix, times)[0]
    refinement_times = refinement_cost * REFINED_FRACTIONS
    return fixed_cost + policy_cost + refinement_times, fixed_cost + refinement_times


def print_miou_difference(title: str, policy_curve: np.ndarray, rule_curve: np.ndarray) -> None:
    """Compares the policy with the best rule, where that rule reaches half of the total gain."""
    half_index = np.argmax(rule_curve >= (rule_curve[0] + rule_curve[-1]) / 2)
    difference = policy_curve - rule_curve
    print(
        f"{title}: {difference[half_index]:+.1f} where the best rule has half the gain "
        f"({REFINED_FRACTIONS[half_index]:.1%}); "
        f"elsewhere {np.nanmin(difference):+.1f} to {np.nanmax(difference):+.1f}"
    )


def plot_curves(
    path: str, curves: ArraysByRanking, policy_times: np.ndarray, rule_times: np.ndarray
) -> None:
    figure, axes = pyplot.subplots(figsize=(6, 4), layout="constrained")
    plotted_range = slice(PRINTED_INDICES[-2] + 1)
    for name, curve in curves.items():
        times = policy_times if name == "learned" else rule_times
        axes.plot(times[plotted_range], curve[plotted_range], label=name)
    axes.set(xlabel="ms per image, after the backbone", ylabel="mIoU")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("run_dirs", nargs="+")
    parser.add_argument("--curves", metavar="PNG", help="also time the first run, and plot to PNG")
    options = parser.parse_args()
    run_curves = [compute_curves(run_dir) for run_dir in options.run_dirs]
    curves = {name: np.mean([run[name] for run in run_curves], 0) for name in run_curves[0]}
    best_rule_curve = np.max([curves[name] for name in RULES], 0)
    rows = {"% of cells": 100 * REFINED_FRACTIONS} | curves
    print_miou_difference("At equal refined fraction", curves["learned"], best_rule_curve)
    if options.curves:
        policy_times, rule_times = measure_milliseconds(options.run_dirs[0])
        rows |= {"ms, the policy": policy_times, "ms, a rule": rule_times}
        equal_time_curve = np.interp(rule_times, policy_times, curves["learned"], left=np.nan)
        print_miou_difference("At equal time", equal_time_curve, best_rule_curve)
        plot_curves(options.curves, curves, policy_times, rule_times)
    for name, values in rows.items():
        print(f"{name:16}{''.join(f'{values[index]:7.1f}' for index in PRINTED_INDICES)}")


if __name__ == "__main__":
    main()
