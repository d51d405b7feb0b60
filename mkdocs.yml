site_name: genbayes
site_description: Bayesian inference when the likelihood is wrong, missing or has no normaliser.
theme:
  name: readthedocs
  # Pygments highlights at build time, so the manual loads no script from elsewhere.
  highlightjs: false
extra_css: [manual.css]
use_directory_urls: false
exclude_docs: "*.py"

nav:
  - Getting started: index.md
  - Building a model:
      - losses-and-rules.md
      - unnormalised-models.md
      - dependent-rows.md
      - power-priors.md
      - migrating.md
  - Fitting it:
      - choosing-eta.md
      - sampling.md
      - predicting.md
      - reading-the-report.md
      - saving-and-arviz.md
  - Using it:
      - comparing-models.md
      - sequential-prediction.md
      - decisions.md
      - extended-likelihood.md
  - Reference:
      - reference.md
      - equations.md
      - limits.md
      - benchmarks.md
      - architecture.md

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - toc:
      permalink: true
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
