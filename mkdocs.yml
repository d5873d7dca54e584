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
  - Tutorial: index.md
  - Guides:
      - Classes:
          - Classes and fields: classes.md
          - Static values: statics.md
          - Enums: enums.md
          - Wrappers and methods: wrappers.md
          - Testing your classes: testing.md
      - Trees:
          - Select, edit and compare: trees.md
          - Batches: batches.md
          - Transforms and control flow: transforms.md
          - Packed state: pack.md
          - Many devices: devices.md
          - Plots: plot.md
      - Fits:
          - Fitting data: optimize.md
          - Solvers: solvers.md
          - Flat vectors: ravel.md
          - Domains: domains.md
      - Saving:
          - Checkpoints: checkpoints.md
          - Exported programs: export.md
      - Other libraries:
          - Optax: optax.md
          - Equinox, Flax, Diffrax and Optimistix: libraries.md
          - torch: torch.md
          - Warp: warp.md
          - Coming from another library: migrating.md
  - Reference:
      - API: api.md
      - Limits: limits.md
      - Performance: performance.md
      - Architecture: architecture.md
