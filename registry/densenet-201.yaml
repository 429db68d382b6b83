name: densenet-201
summary: DenseNet-201 in plain PyTorch.
task: classification
builder: pcp_plugins.models.densenet:DenseNet
arguments: {blocks: [6, 12, 48, 32], growth: 32, in_chans: 3, num_classes: 1000}
size_limits: height and width are at least 29
weights:
  tv_in1k:
    summary: ImageNet weights, downloaded through timm.
    timm: densenet201.tv_in1k
