site_name: torchsets
strict: true
use_directory_urls: false  # So that the site opens from a folder, with no server.

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: { warn_unknown_params: false, warn_missing_types: false }
            docstring_section_style: list
            filters: public
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_root_members_full_path: false
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - tutorial.md
  - Your job:
      - abstention.md
      - shortlists.md
      - rewards.md
      - labelling.md
      - report.md
      - deployment.md
      - monitoring.md
  - Your data:
      - images.md
      - models.md
      - tables.md
      - classifier.md
      - taxonomies.md
  - Going further:
      - learning.md
      - recipes.md
  - Why it holds:
      - methods.md
      - auto.md
      - results.md
      - speed.md
  - Reference:
      - reference.md
      - command-line.md
      - Python:
          - api/classifier.md
          - api/data.md
          - api/results.md
          - api/rewards.md
          - api/calibration.md
          - api/abstention.md
          - api/monitoring.md
          - api/metrics.md
          - api/recipes.md
      - architecture.md
      - development.md
