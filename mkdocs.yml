site_name: fewbits
use_directory_urls: false  # so that site/index.html opens with no server
exclude_docs: |
  hooks.py
  __pycache__/
hooks: [docs/hooks.py]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: ["docs/hooks.py:Docstrings"]
            docstring_style: null
            members_order: __all__
            filters: public
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_source: false
            show_root_toc_entry: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/run-a-model.md
      - tutorials/study-a-format.md
      - tutorials/train.md
  - Guides:
      - quantizing.md
      - models.md
      - fusion.md
      - training.md
      - arrays.md
      - compilers.md
      - checkpoints.md
      - layouts.md
      - gpu.md
  - Reference:
      - cli.md
      - api.md
      - reference/fewbits.md
      - reference/torch.md
      - numerics.md
      - performance.md
      - measurements.md
  - Contributing:
      - architecture.md
      - extending.md
