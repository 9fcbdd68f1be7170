site_name: gpbasis
site_description: Gaussian processes and basis expansions on JAX, in any units.
site_dir: build/site
use_directory_urls: false
strict: true
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
validation: {omitted_files: warn, anchors: warn, unrecognized_links: warn}
extra_css: [style.css]

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer, toc.integrate]

markdown_extensions: [tables, md_in_html, pymdownx.highlight, pymdownx.superfences]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/docstrings.py]
            inherited_members: [__init__]
            show_attribute_values: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            filters: ["!^_", "^__call__$"]
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}

nav:
  - Getting started: index.md
  - Which method: choosing.md
  - Coming from other libraries: migrating.md
  - Guide:
      - data.md
      - gaussian-processes.md
      - sparse.md
      - bases.md
      - operators.md
      - fitting.md
      - laplace.md
      - nested.md
      - batches.md
      - gpus.md
      - jax.md
      - plots.md
      - saving.md
      - extending.md
  - Notebooks:
      - notebooks/01-bases.md
      - notebooks/02-three-methods.md
      - notebooks/03-regression-to-kernels.md
      - notebooks/04-co2.md
      - notebooks/05-gradients-and-pdes.md
      - notebooks/06-pseudo-inputs.md
      - notebooks/07-nested-models.md
      - notebooks/08-inside-jax.md
      - notebooks/09-batch-job.md
  - Background:
      - mathematics.md
      - numerics.md
      - benchmarks.md
      - benchmarks-models.md
      - architecture.md
      - changelog.md
  - Reference:
      - reference/gpbasis.md
      - reference/kernels.md
      - reference/bases.md
      - reference/ops.md
      - reference/nested.md
