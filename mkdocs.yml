# `make docs` puts the pages together in docs_dir, and builds the site.
site_name: doomcut
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false  # so that the site opens from a folder
exclude_docs: __pycache__/

theme:
  name: material
  font: false  # the site asks no other host for anything
  features: [content.code.copy, navigation.sections, navigation.footer, toc.integrate]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: README.md
  - docs/install.md
  - docs/concepts.md
  - Tutorials:
      - docs/tutorials/logs.md
      - docs/tutorials/trl.md
      - docs/tutorials/cluster.md
  - Guides:
      - docs/own-loop.md
      - docs/trainers.md
      - docs/collector.md
      - docs/troubleshooting.md
  - docs/benchmarks.md
  - Reference:
      - Overview: docs/reference/README.md
      - docs/reference/commands.md
      - docs/reference/settings.md
      - docs/reference/metrics.md
      - docs/reference/versions.md
      - docs/reference/gate.md
      - docs/reference/messages.md
      - docs/reference/advantages.md
      - docs/reference/scorers.md
      - docs/reference/calibration.md
      - docs/reference/logs.md
      - docs/reference/evaluation.md
      - docs/reference/forecast.md
      - docs/reference/training-benchmark.md
      - docs/reference/clock-benchmark.md
      - docs/reference/trl.md
      - docs/reference/verl.md
      - docs/reference/loops.md
      - docs/reference/proxy.md
      - docs/reference/training.md
      - docs/reference/collector.md
      - docs/reference/environments.md
      - docs/reference/engines.md
      - docs/reference/records.md
      - docs/reference/doctor.md
  - docs/contributing.md
  - CHANGELOG.md
