site_name: onemesh
hooks: [docs/version.py]
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
nav:
  - Getting started: index.md
  - Spreading a script: spread.md
  - Porting:
      - From PyTorch, Accelerate, Lightning or the Trainer: porting.md
      - From OneFlow: porting-oneflow.md
  - Training:
      - training.md
      - data.md
      - sharding.md
      - mesh.md
      - lora.md
      - exactness.md
      - checkpoints.md
      - buckets.md
      - logging.md
  - Running:
      - launching.md
      - checking.md
      - rehearsing.md
      - fitting.md
      - gpus.md
      - clusters.md
      - errors.md
  - Other layouts:
      - global-tensors.md
      - data-parallel.md
  - Reference:
      - reference.md
      - checkpoint-format.md
      - benchmarks.md
      - architecture.md
