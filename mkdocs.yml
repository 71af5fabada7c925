site_name: gas_gym
site_description: Graph-Assisted Stitching for Gymnasium and Stable-Baselines3
theme: readthedocs
use_directory_urls: false

nav:
  - index.md
  - Guides:
      - robot.md
      - data.md
      - bags.md
      - training.md
      - envs.md
      - columns.md
      - planning.md
      - arriving.md
      - chance.md
      - practice.md
      - manipulation.md
      - sensors.md
      - images.md
      - things.md
      - pictures.md
      - export.md
      - recording.md
      - kitchen.md
      - troubleshooting.md
  - Reference:
      - api.md
      - settings.md
      - format.md
      - limits.md
  - Background:
      - method.md
      - results.md
      - performance.md
      - architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
