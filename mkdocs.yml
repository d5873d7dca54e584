site_name: leafwise
site_description: attrs classes as JAX pytrees that are fast and never silently wrong

theme:
  name: material
  font: false
  palette:
    primary: teal
  features: [content.code.copy, navigation.footer, navigation.sections]

exclude_docs: figures/

markdown_extensions:
  - admonition
  - pymdownx.details
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.snippets:
      base_path: docs
      check_paths: true
  - toc:
      permalink: true

validation:
  omitted_files: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            filters: ["!^_"]
            heading_level: 2
            members_order: alphabetical
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - Tour: index.md
  - Guides:
      - Classes and fields: classes.md
      - Enums: enums.md
      - Everyday work on trees: trees.md
      - Batches: batches.md
      - Transforms and control flow: transforms.md
      - Flat vectors: ravel.md
      - Fitting data: optimize.md
      - Solvers: solvers.md
      - Packed state: pack.md
      - Wrappers and the prelude: wrappers.md
      - Testing your classes: testing.md
      - Picturing a tree: plot.md
  - Neighbours:
      - Many devices: devices.md
      - Orbax and pickle: checkpoints.md
      - jax.export: export.md
      - torch: torch.md
      - Warp: warp.md
      - Optax: optax.md
      - Equinox: equinox.md
      - Flax: flax.md
      - Diffrax: diffrax.md
      - Optimistix: optimistix.md
  - Reference:
      - API: api.md
      - Common mistakes: mistakes.md
      - Known limits: limits.md
      - Coming from other libraries: migrating.md
      - Performance: performance.md
      - Architecture: architecture.md
