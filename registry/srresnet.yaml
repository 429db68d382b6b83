name: srresnet
summary: SRResNet with four residual blocks. RGB in [0, 1], in and out.
task: super_resolution
builder: pcp_plugins.models.srresnet:SRResNet
arguments:
  scale: 2
  channels: 64
  blocks: 4
  outer_kernel: 9
  tail_channels: null
  batch_norm: true
  image_skip: false
weights:
  coco_x2:
    summary: ×2 with aPCP, from the srresnet recipe on 36 photos of COCO (Lin et al. 2014).
    saved: srresnet.coco_x2
