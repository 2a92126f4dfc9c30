site_name: bayesops
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
hooks: [scripts/mkdocs_hooks.py]
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md, bayesops, notebooks]
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Home: index.md
  - choosing.md
  - Tutorials:
      - tutorials/tumours.md
      - tutorials/cell-types.md
      - tutorials/flights.md
      - tutorials/own-model.md
      - tutorials/new-op.md
  - RNA-seq:
      - deconvolution.md
      - references.md
      - purity.md
      - compare.md
      - warnings.md
      - files.md
      - deconvolution-model.md
  - PyMC:
      - fuse.md
      - likelihood.md
      - fields.md
      - ops.md
      - samplers.md
      - gpu.md
      - gpu-node.md
  - Examples:
      - models.md
      - notebooks/rnamix.md
      - notebooks/rnamix_from_single_cells.md
      - notebooks/flights.md
      - notebooks/sgld_against_nuts.md
      - notebooks/image_models.md
      - notebooks/hosted_gpu.md
  - benchmarks.md
  - api.md
  - The project:
      - CHANGELOG.md
      - CONTRIBUTING.md
      - architecture.md
      - credits.md
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.arithmatex:
      generic: true
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false  # a PyMC distribution takes its parameters through dist()
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_signature_annotations: false
            separate_signature: true
