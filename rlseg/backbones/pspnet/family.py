"""The ResNet family's registry entry, with its published checkpoints."""

from rlseg.backbones.pspnet import caffe, pytorch
from rlseg.backbones.pspnet.network import PSPNet
from rlseg.backbones.pspnet.slicing import slice_channels
from rlseg.backbones.pspnet.spec import ResNetSpec
from rlseg.backbones.registry import BackboneFamily
from rlseg.utils.downloads import Download


def _make_mmsegmentation_download(name: str, suffix: str) -> Download:
    return Download(
        f"https://download.openmmlab.com/mmsegmentation/v0.5/pspnet/{name}/{name}_{suffix}.pth",
        f"{name}_{suffix}.pth",
        "MMSegmentation's weights are under Apache-2.0; their training data has its own terms.",
        f"sha256:{suffix[-8:]}",
    )


def _make_keras_download(key: str, name: str) -> Download:
    return Download(
        f"https://www.dropbox.com/s/{key}/{name}.h5?dl=1",
        f"keras_{name}.h5",
        "see github.com/Vladkryvoruchko/PSPNet-Keras-tensorflow, which publishes no checksum.",
    )


_DOWNLOADS = {
    "pspnet50_ade20k": _make_mmsegmentation_download(
        "pspnet_r50-d8_512x512_160k_ade20k", "20200615_184358-1890b0bd"
    ),
    "pspnet101_ade20k": _make_mmsegmentation_download(
        "pspnet_r101-d8_512x512_160k_ade20k", "20200615_100650-967c316f"
    ),
    "pspnet101_cityscapes": _make_mmsegmentation_download(
        "pspnet_r101-d8_512x1024_80k_cityscapes", "20200606_112211-e1e1100f"
    ),
    "pspnet101_pascal_context": _make_mmsegmentation_download(
        "pspnet_r101-d8_480x480_40k_pascal_context", "20200911_211210-bf0f5d7c"
    ),
    "keras_pspnet50_ade20k": _make_keras_download("0uxn14y26jcui4v", "pspnet50_ade20k"),
    "keras_pspnet101_cityscapes": _make_keras_download("c17g94n946tpalb", "pspnet101_cityscapes"),
}


RESNET_FAMILY = BackboneFamily(
    spec_type=ResNetSpec,
    network=PSPNet,
    translate_state=pytorch.translate_timm,
    file_readers={
        ".ckpt": caffe.read_tensorflow,
        ".h5": caffe.read_keras,
        ".hdf5": caffe.read_keras,
        ".pth": pytorch.read_pth,
        ".pt": pytorch.read_pth,
    },
    downloads=_DOWNLOADS,
    hub_pattern=r"timm/[\w.-]+",
    slice_arrays=slice_channels,
)
