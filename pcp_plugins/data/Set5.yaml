name: Set5
summary: 5 ground-truth images for testing super-resolution.
origin: Bevilacqua et al. 2012, as packaged by Huang, Singh and Ahuja 2015.
homepage: https://github.com/jbhuang0604/SelfExSR
licence: For research use.
layout: img_001.png to img_005.png.
preparation: >-
  The package's files img_NNN_SRF_2_HR.png, which are cropped to even sizes, are renamed and
  otherwise unchanged.
image_count: 5
url: https://raw.githubusercontent.com/jbhuang0604/SelfExSR/master/data/Set5/image_SRF_2/img_{number:03d}_SRF_2_HR.png
include: (img_\d{3})(?:_SRF_2_HR)?\.png
rename: \1.png
