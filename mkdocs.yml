site_name: latentmundlak
site_description: Latent Mundlak models from R-style formulas

theme:
  name: material
  font: false
  features:
    - content.code.copy
    - navigation.sections

nav:
  - Start: index.md
  - Worked papers:
      - Schools, wages and siblings: papers.md
      - Surveys and imputed data: surveys.md
      - Diaries and panels: series.md
  - Guide:
      - The true mean: true-mean.md
      - Effects: effects.md
      - Choosing an estimator: choosing.md
      - Extensions: extensions.md
      - Times to events: survival.md
      - Shares: shares.md
      - Fitting: fitting.md
      - Reporting: reporting.md
      - Prediction and scoring: prediction.md
      - Interpreting: interpret.md
      - Comparing estimators: comparisons.md
      - Saving: saving.md
  - Coming from:
      - Bambi: from-bambi.md
      - brms: from-brms.md
      - Mplus: from-mplus.md
  - Reference:
      - Formulas: formulas.md
      - Data: data.md
      - Priors: priors.md
      - Limits: limits.md
      - API: api.md
  - Background:
      - Mathematics: mathematics.md
      - Sampling: sampling.md
      - Evidence: evidence.md
      - Performance: performance.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - docs/hooks.py
exclude_docs: |
  hooks.py
  __pycache__/

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            merge_init_into_class: true

markdown_extensions:
  - pymdownx.arithmatex:
      generic: true
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

extra_javascript:
  - https://cdn.jsdelivr.net/npm/mathjax@3.2.2/es5/tex-mml-chtml.js
