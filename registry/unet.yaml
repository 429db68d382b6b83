name: unet
summary: The small U-Net of Ullah and Song 2024. Returns logits.
task: segmentation
builder: pcp_plugins.models.unet:UNet
arguments: {in_chans: 1, num_classes: 1, width: 8, dropout: 0.5}
size_limits: height and width are multiples of 8
