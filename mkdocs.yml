site_name: nanguard
site_description: Find NaN and Inf in tensors, and the operation that made them
strict: true
use_directory_urls: false

theme:
  name: material
  font: false # The theme would load its fonts from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

nav:
  - Start:
      - Home: index.md
      - Start from the symptom: symptoms.md
      - Coming from other tools: migrating.md
  - Find the cause:
      - Tracing: tracing.md
      - Reading a finding: findings.md
      - Finding the cure: cures.md
      - NaN from the data: data.md
      - Auditing a data set: audit.md
      - Comparing two runs: comparing.md
      - pytest: pytest.md
      - What a trace reports: reported.md
      - Blind spots: blind-spots.md
  - Protect a run:
      - Guarding a script: scripts.md
      - Guarding a step: guard.md
      - Lightning and transformers: trainers.md
      - Incidents, dumps and metrics: incidents.md
      - Divergence and rollbacks: divergence.md
      - Float16: float16.md
      - Float16 plans: float16-plans.md
      - Unscaling gradients: unscaling.md
      - The guard's exact rules: guard-rules.md
  - Check tensors and files:
      - Tensors: checking.md
      - What can be checked: containers.md
      - Checkpoints: checkpoints.md
      - Checkpoint formats: formats.md
      - Folders and archives: folders.md
      - Dask: dask.md
  - Frameworks and hardware:
      - Keras: keras.md
      - TensorFlow: tensorflow.md
      - Flax and Equinox: flax.md
      - Distributed training: distributed.md
      - Launchers: launchers.md
      - GPUs: gpu.md
      - Backends: backends.md
  - Reference:
      - Names, commands and formats: reference.md
      - Python API: api.md
      - Performance: performance.md
      - Limits: limits.md
  - Extend:
      - Writing a backend: plugins.md
      - Architecture: architecture.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

hooks:
  - scripts/check_reference.py

watch:
  - nanguard

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # So nothing is imported.
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
            # A trainer's hooks are for the trainer to call.
            filters: ["!^_", "!^on_(?!device)"]
            heading_level: 3
            inherited_members: true
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_labels: false
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
