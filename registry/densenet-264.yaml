name: densenet-264
summary: DenseNet-264 in plain PyTorch.
task: classification
builder: pcp_plugins.models.densenet:DenseNet
arguments: {blocks: [6, 12, 64, 48], growth: 32, in_chans: 3, num_classes: 1000}
size_limits: height and width are at least 29
