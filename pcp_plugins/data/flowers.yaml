name: flowers
summary: 3,666 photos of five kinds of flowers.
origin: TensorFlow's flower_photos, by the Flickr photographers that its LICENSE.txt lists.
homepage: https://www.tensorflow.org/datasets/catalog/tf_flowers
licence: CC BY 2.0.
layout: The directories daisy, dandelion, roses, sunflowers and tulips, and LICENSE.txt.
preparation: >-
  Four duplicates among the 3,670 photos of flower_photos.tgz are omitted. The rest are reduced to
  a short side of at most 160 with a Lanczos filter, and saved as JPEG of quality 85.
image_count: 3666
url: https://storage.googleapis.com/download.tensorflow.org/example_images/flower_photos.tgz
include: (daisy|dandelion|roses|sunflowers|tulips)/[\w-]+\.jpg|(?<=flower_photos/)LICENSE\.txt
exclude:
  - roses/15922772266_1167a06620.jpg  # one photo with two labels
  - tulips/15922772266_1167a06620.jpg
  - sunflowers/15066430311_fb57fa92b0_m.jpg
  - sunflowers/15072973261_73e2912ef2_n.jpg
converter: pcp_plugins.data.converters:shrink_photo
arguments: {short_side: 160, quality: 85}
