site_name: xai_torch
site_description: Explain any model in its user's own terms, with every claim checked.
site_dir: build/site
# So that the pages also open as files.
use_directory_urls: false

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  # Its default fonts would come from another site.
  font: false
  palette:
    primary: blue grey
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, toc.follow]
extra_css: [site.css]

hooks: [scripts/manual/hooks.py]
watch: [README.md, CHANGELOG.md, xai_torch]

markdown_extensions:
  - md_in_html
  - pymdownx.highlight: { pygments_lang_class: true }
  - pymdownx.magiclink
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/manual/docstrings.py]
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - Manual:
      - Start:
          - Overview: README.md
          - Tutorial: tutorial.md
          - Choosing a method: choosing.md
          - From shap or Captum: migrating.md
      - Audit a model:
          - From the command line: command-line.md
          - From Python: python.md
          - Share a report: report.md
          - Draw a result: plots.md
          - Give the reasons for each decision: reason-table.md
      - Ask a question:
          - What does the model use?: anova.md
          - What moved this prediction?: shapley.md
          - What is enough for it?: reasons.md
          - What would change it?: recourse.md
          - How sure is it?: calibration.md
          - Prove it for a net: proofs.md
          - Use gradients: gradients.md
          - Test an attribution: faithfulness.md
      - Shape the question:
          - Groups and baselines: players.md
          - Rules: rules.md
          - Dependent columns: distributions.md
      - Beyond tables:
          - Images: images.md
          - Time series: sequences.md
          - Text: text.md
          - A corpus: corpus.md
          - Prompts: prompts.md
          - Hidden layers: layers.md
          - Concept models: concepts.md
      - Put it to work:
          - In training: training.md
          - Save, serve and batch: deployment.md
          - On a GPU: devices.md
  - Reference:
      - Python API: reference.md
      - Models: models.md
      - Tables and files: tables.md
      - Formats and the service: bundles.md
      - Changelog: CHANGELOG.md
  - Background:
      - Methods and limits: methods.md
      - Measured results: results.md
      - Performance: performance.md
      - Architecture: architecture.md
      - Development: development.md
