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
  - Spread a script: spread.md
  - Write a script with om.Run:
      - porting.md
      - training.md
      - data.md
      - sharding.md
      - mesh.md
      - lora.md
      - checkpoints.md
      - buckets.md
      - logging.md
  - Examine a DDP script, or any other:
      - checking.md
      - rehearsing.md
      - fitting.md
      - reports.md
  - For every job:
      - exactness.md
      - launching.md
      - clusters.md
      - errors.md
      - gpus.md
  - Other layouts:
      - global-tensors.md
      - porting-oneflow.md
      - data-parallel.md
  - Reference:
      - reference.md
      - checkpoint-format.md
      - benchmarks.md
      - architecture.md
      - torch-internals.md
