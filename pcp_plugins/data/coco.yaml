name: coco
summary: 128 photos of COCO train2017, for training super-resolution.
origin: Lin et al. 2014, and the photos' Flickr photographers.
homepage: https://cocodataset.org
licence: >-
  Each photo has its photographer's licence, which COCO's annotations list. Some forbid commercial
  use or derivatives.
layout: 000000000009.jpg to 000000000650.jpg, of mixed sizes. One is grey.
preparation: The 128 photos that are known as COCO128 are taken from train2017, unchanged.
image_count: 128
url: http://images.cocodataset.org/train2017/{number:012d}.jpg
archives: [train2017.zip]
numbers: [
  9, 25, 30, 34, 36, 42, 49, 61, 64, 71, 72, 73, 74, 77, 78, 81, 86, 89, 92, 94, 109, 110, 113,
  127, 133, 136, 138, 142, 143, 144, 149, 151, 154, 164, 165, 192, 194, 196, 201, 208, 241, 247,
  250, 257, 260, 263, 283, 294, 307, 308, 309, 312, 315, 321, 322, 326, 328, 332, 338, 349, 357,
  359, 360, 368, 370, 382, 384, 387, 389, 394, 395, 397, 400, 404, 415, 419, 428, 431, 436, 438,
  443, 446, 450, 459, 471, 472, 474, 486, 488, 490, 491, 502, 508, 510, 514, 520, 529, 531, 532,
  536, 540, 542, 544, 560, 562, 564, 569, 572, 575, 581, 584, 589, 590, 595, 597, 599, 605, 612,
  620, 623, 625, 626, 629, 634, 636, 641, 643, 650,
]
