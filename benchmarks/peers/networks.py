"""The baseline networks. Each maps standardised images of any size to full-resolution logits."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

_CELL_SIZE = 12
_PATCH_SIZE = 14


class ResNetSegmenter(nn.Module):
    """A decoder of segmentation-models-pytorch on an ImageNet ResNet-18, trained end to end."""

    crop_size = 256

    def __init__(self, decoder: str, class_count: int) -> None:
        import segmentation_models_pytorch as smp

        super().__init__()
        self.model = getattr(smp, decoder)("resnet18", encoder_weights=None, classes=class_count)
        weights = load_file(hf_hub_download("timm/resnet18.tv_in1k", "model.safetensors"))
        self.model.encoder.load_state_dict(weights)
        self.parameter_groups = [{"params": list(self.parameters()), "lr": 1e-3}]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        height, width = images.shape[2:]
        padded = functional.pad(images, (0, -width % 32, 0, -height % 32))
        return self.model(padded)[..., :height, :width]


class TunedDINOv2(nn.Module):
    """DINOv2-S at a 12-pixel cell, with its last four layers fine-tuned and a small decoder."""

    crop_size = 252

    def __init__(self, class_count: int) -> None:
        from transformers import Dinov2Model

        super().__init__()
        self.encoder = Dinov2Model.from_pretrained("facebook/dinov2-small").requires_grad_(False)
        tuned_layers = self.encoder.encoder.layer[-4:].requires_grad_(True)
        self.decoder = nn.Sequential(
            *_build_conv_block(3 * 384, 128, 1),
            *_build_conv_block(128, 128, 3),
            nn.Upsample(scale_factor=2, mode="bilinear"),
            *_build_conv_block(128, 64, 3),
            nn.Conv2d(64, class_count, 1),
        )
        self.parameter_groups = [
            {"params": list(self.decoder.parameters()), "lr": 2e-3},
            {"params": list(tuned_layers.parameters()), "lr": 1e-4},
        ]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        size = images.shape[2:]
        grid_shape = [round(length / _CELL_SIZE) for length in size]
        enlarged = functional.interpolate(
            images, [n * _PATCH_SIZE for n in grid_shape], mode="bilinear"
        )
        states = self.encoder(enlarged, output_hidden_states=True).hidden_states
        tokens = torch.cat([self.encoder.layernorm(states[n]) for n in (-7, -4, -1)], -1)
        logits = self.decoder(tokens[:, 1:].unflatten(1, grid_shape).permute(0, 3, 1, 2))
        return functional.interpolate(logits, size, mode="bilinear")


def _build_conv_block(in_channels: int, out_channels: int, kernel_size: int) -> list[nn.Module]:
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, padding=kernel_size // 2, bias=False)
    return [conv, nn.BatchNorm2d(out_channels), nn.ReLU()]


def build_network(name: str, class_count: int) -> ResNetSegmenter | TunedDINOv2:
    network = TunedDINOv2(class_count) if name == "DINOv2" else ResNetSegmenter(name, class_count)
    return network.to(memory_format=torch.channels_last)
