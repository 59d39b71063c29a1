"""Trains a baseline for a fixed time, and prints its validation mIoU at the original resolution.

AdamW with polynomial decay, on batches of four crops, with cross-entropy and Dice.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from torch.nn import functional

from benchmarks.peers import data, networks

BATCH_SIZE = 4
WARMUP_STEPS = 30
# Emulated bfloat16 would only slow the baseline down.
USE_BFLOAT16 = torch.cpu._is_avx512_bf16_supported()


def compute_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    # Subsampling costs no accuracy, and with many classes the loss is a large part of the step time.
    logits = logits[..., ::2, ::2].permute(0, 2, 3, 1).flatten(0, 2).float()
    labels = labels[:, ::2, ::2].flatten()
    valid_mask = labels != data.IGNORE_LABEL
    logits = logits[valid_mask]
    labels = labels[valid_mask]
    log_p = logits.log_softmax(1)
    class_count = logits.shape[1]
    label_log_p = log_p.gather(1, labels[:, None])[:, 0]
    intersection = torch.zeros(class_count).index_add(0, labels, label_log_p.exp())
    label_counts = torch.bincount(labels, minlength=class_count)
    dice = (2 * intersection + 1) / (log_p.exp().sum(0) + label_counts + 1)
    return -label_log_p.mean() + (1 - dice[label_counts > 0]).mean()


@torch.no_grad()
def compute_class_ious(
    model: torch.nn.Module, pairs: list[data.Pair], class_count: int, scale: float
) -> torch.Tensor:
    confusion = torch.zeros(class_count**2, dtype=torch.long)
    for image, mask in pairs:
        with torch.autocast("cpu", enabled=USE_BFLOAT16):
            logits = model(data.to_image_tensor([data.rescale_image(image.convert("RGB"), scale)]))
        labels = data.to_label_tensor([mask], class_count)
        predicted = functional.interpolate(logits, labels.shape[1:], mode="bilinear").argmax(1)
        confusion_indices = (labels * class_count + predicted)[labels != data.IGNORE_LABEL]
        confusion += torch.bincount(confusion_indices, minlength=class_count**2)
    confusion = confusion.reshape(class_count, class_count)
    return confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=("DINOv2", "Unet", "FPN", "PSPNet"))
    parser.add_argument("data_dir", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--scale", type=float, default=1, help="the scale of the input images")
    parser.add_argument(
        "--balanced", type=float, default=0.5, help="the fraction of class-balanced crops"
    )
    parser.add_argument("--turns", action="store_true", help="add rotation and flip augmentation")
    options = parser.parse_args()
    torch.manual_seed(0)
    class_count = data.count_classes(options.data_dir)
    model = networks.build_network(options.network, class_count).train()
    start_time = time.monotonic()
    step_count = 0
    pairs = data.load_split(options.data_dir, "train")
    sample_crop = data.CropSampler(
        pairs, model.crop_size, options.scale, options.balanced, not options.turns
    )
    optimizer = torch.optim.AdamW(model.parameter_groups, fused=True)
    learning_rates = [group["lr"] for group in optimizer.param_groups]
    while (progress := (time.monotonic() - start_time) / 60 / options.minutes) < 1:
        step_count += 1
        for group, learning_rate in zip(optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = learning_rate * (1 - progress) ** 0.9 * min(step_count / WARMUP_STEPS, 1)
        images, masks = zip(*(sample_crop() for _ in range(BATCH_SIZE)), strict=True)
        with torch.autocast("cpu", enabled=USE_BFLOAT16):
            logits = model(data.to_image_tensor(images))
        optimizer.zero_grad()
        compute_loss(logits, data.to_label_tensor(masks, class_count)).backward()
        optimizer.step()
    ious = compute_class_ious(
        model.eval(), data.load_split(options.data_dir, "val"), class_count, options.scale
    )
    scores = {"miou": float(ious.nanmean()), "class_iou": [round(x, 3) for x in ious.tolist()]}
    print(json.dumps({"steps": step_count, "bfloat16": USE_BFLOAT16, **scores}))


if __name__ == "__main__":
    main()
