site_name: sfda
site_description: Source-free domain adaptation for image classifiers
strict: true
use_directory_urls: false # So that the site can be opened from a folder.
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Guide:
      - Start: index.md
      - concepts.md
      - your-model.md
      - your-data.md
      - labels.md
      - lightning.md
      - components.md
      - domains.md
      - dashboards.md
      - sweeps.md
      - several-gpus.md
  - Reference:
      - methods.md
      - auto.md
      - gmm.md
      - consistency.md
      - outputs.md
      - architecture.md
      - API:
          - api/adapter.md
          - api/lightning.md
          - api/models.md
          - api/data.md
          - api/components.md
          - api/pseudo_labelers.md
          - api/losses.md
          - api/predictors.md
          - api/memory.md
          - api/metrics.md
          - api/experiments.md
      - changelog.md
  - Results:
      - ranking.md
      - suite.md
      - baselines.md
      - rivals.md
      - study.md
      - speed.md
      - reproducing.md

not_in_nav: source/

validation:
  anchors: warn
  unrecognized_links: warn

theme:
  name: material
  font: false # The site loads nothing from elsewhere.
  features: [navigation.tabs, content.code.copy]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - admonition
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # As on GitHub.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/fence_doctests.py]
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
