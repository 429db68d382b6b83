name: dncnn
summary: A small DnCNN, after Zhang et al. 2017. Any channels in [0, 1], in and out.
task: restoration
builder: pcp_plugins.models.dncnn:DnCNN
arguments: {in_chans: 3, width: 32, depth: 8, batch_norm: true}
