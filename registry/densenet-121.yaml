name: densenet-121
summary: DenseNet-121 in plain PyTorch.
task: classification
builder: pcp_plugins.models.densenet:DenseNet
arguments: {blocks: [6, 12, 24, 16], growth: 32, in_chans: 3, num_classes: 1000}
size_limits: height and width are at least 29
weights:
  ra_in1k:
    summary: ImageNet weights, downloaded through timm.
    timm: densenet121.ra_in1k
  tv_in1k:
    summary: ImageNet weights, downloaded through timm.
    timm: densenet121.tv_in1k
