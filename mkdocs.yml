site_name: fedcore
site_description: A federated-learning engine that embeds in a Python application
strict: true
use_directory_urls: false # So that the pages also open straight from the disk.
exclude_docs: |
  /*.py
  __pycache__/
hooks: [docs/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Otherwise each page asks Google for its fonts.
  features: [content.code.copy, navigation.footer, navigation.indexes, navigation.tabs]

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - autorefs: { resolve_closest: true }
  - mkdocstrings:
      handlers:
        python:
          paths: [., adapters]
          options:
            docstring_options: { warn_missing_types: false }
            docstring_section_style: list
            extensions: [docs/signatures.py]
            group_by_category: false
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            show_symbol_type_heading: true
            unwrap_annotated: true

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/script.md
      - tutorials/service.md
      - tutorials/study.md
  - Guides:
      - Train:
          - guides/trainers.md
          - guides/recipes.md
          - guides/frameworks.md
          - guides/huggingface.md
          - guides/strategies.md
          - guides/speed.md
          - guides/migrating.md
      - Data:
          - guides/data.md
          - guides/tables.md
      - Run and watch:
          - guides/runs.md
          - guides/events.md
          - guides/forks.md
          - guides/command-line.md
          - guides/experiments.md
          - guides/dashboard.md
          - guides/clusters.md
      - Real sites:
          - guides/sites.md
          - guides/steward.md
          - guides/studies.md
          - guides/privacy.md
          - guides/compression.md
      - guides/extending.md
  - Reference:
      - reference/glossary.md
      - reference/warnings.md
      - reference/figures.md
      - reference/cli.md
      # docs/hooks.py adds a page for each public module here.
  - Design:
      - design/architecture.md
      - design/guarantees.md
      - design/formats.md
      - design/privacy.md
      - design/threat-model.md
      - design/scaling.md
