site_name: structmat
site_description: Trainable structured matrices for PyTorch
theme:
  name: readthedocs
  highlightjs: false
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  anchors: warn
nav:
  - Home: index.md
  - tutorial.md
  - concepts.md
  - gallery.md
  - data.md
  - pytorch.md
  - tying.md
  - channels.md
  - pruning.md
  - solves.md
  - inverse-problems.md
  - distributed.md
  - files.md
  - format.md
  - plots.md
  - backends.md
  - performance.md
  - coming-from.md
  - examples.md
  - glossary.md
  - api.md
  - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            filters: ["!^_", "^__(r?matmul|add)__$", "!_extra_state$"]
            show_root_heading: true
            show_source: false
            docstring_options:
              warn_missing_types: false
              warn_unknown_params: false
