"""PSPNet on a ResNet, with readers for Caffe's, MMSegmentation's and timm's checkpoints."""
