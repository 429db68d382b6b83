name: lungs
summary: 267 CT slices with lung masks.
origin: K. Mader's "Finding and Measuring Lungs in CT Data" on Kaggle, with its makers' masks.
homepage: https://www.kaggle.com/datasets/kmader/finding-lungs-in-ct-data
licence: Not verified. Read the terms on the data set's page.
layout: >-
  2d_images and 2d_masks hold TIFF files of 256×256 with equal names, such as ID_0000_Z_0142.tif.
  Slices are signed 16-bit Hounsfield units, and masks are 0 or 255.
preparation: >-
  Kaggle's 2d_images and 2d_masks, zipped or not, are averaged down from 512×512 in blocks of 2×2.
  Slices are rounded half to even. A mask's pixel is lung if at least half of its block is.
image_count: 534
archives: [2d_images.zip, 2d_masks.zip, finding-lungs-in-ct-data.zip]
include: (2d_images|2d_masks)/(ID_\d+_Z_\d+\.tif)
converter: pcp_plugins.data.converters:shrink_slice
arguments: {side: 256}
