name: bicubic
summary: Bicubic interpolation, the baseline of super-resolution.
task: super_resolution
builder: pcp_plugins.models.bicubic:Bicubic
arguments: {scale: 2}
