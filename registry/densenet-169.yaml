name: densenet-169
summary: DenseNet-169 in plain PyTorch.
task: classification
builder: pcp_plugins.models.densenet:DenseNet
arguments: {blocks: [6, 12, 32, 32], growth: 32, in_chans: 3, num_classes: 1000}
size_limits: height and width are at least 29
weights:
  tv_in1k:
    summary: ImageNet weights, downloaded through timm.
    timm: densenet169.tv_in1k
