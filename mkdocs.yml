site_name: assert-suite
exclude_docs: "*.py"
theme: readthedocs
validation:
  anchors: warn
nav:
  - index.md
  - Packages:
      - inductor-device-assert.md
      - checked.md
      - fx-meta-propagate.md
      - debug-handle-match.md
      - debug-handle-match-compile.md
      - quantization.md
      - assert-suite.md
  - api.md
  - limits.md
  - Benchmarks:
      - assert-benchmarks.md
      - debug-handle-match-benchmarks.md
  - Maintaining:
      - architecture.md
      - assert-internals.md
      - assert-patches.md
      - releasing.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths:
            - packages/inductor-device-assert/src
            - packages/fx-meta-propagate/src
            - packages/debug-handle-match/src
          options:
            show_root_heading: true
            show_source: false
