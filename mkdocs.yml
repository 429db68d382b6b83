site_name: pcp
site_description: Change how a PyTorch model pads its convolutions.
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Start here: index.md
  - Strategies: strategies.md
  - Converting: converting.md
  - Converting trained weights: trained-models.md
  - Tileable textures: textures.md
  - Holes and missing data: masks.md
  - Probing: probing.md
  - Predicting: predicting.md
  - Image files: files.md
  - Large images without seams: streaming.md
  - Deploying: deploying.md
  - From seams to ONNX: seams.md
  - Recipes and runs: recipes.md
  - Comparing strategies: comparing.md
  - Data: data.md
  - Tasks and metrics: tasks.md
  - Models and the registry: models.md
  - Sharing models: sharing.md
  - Devices and machines: hardware.md
  - Writing a plugin: plugins.md
  - The study: study.md
  - Results: results.md
  - Speed: speed.md
  - Stored formats: formats.md
  - Reference: reference.md
  - Command options: commands.md
  - Architecture: architecture.md
exclude_docs: |
  example-plugin/
  draw_seams.py
  hooks.py
  __pycache__/
validation: {anchors: warn}
hooks: [docs/hooks.py]
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_root_full_path: false, show_source: false, heading_level: 3}
