site_name: Gravity
site_description: An event-driven async engine for handoffs between LLM agents, with suspend and resume.
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_heading: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
markdown_extensions:
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - Building:
      - tools.md
      - handoffs.md
      - history.md
      - patterns.md
      - parallel.md
      - pauses.md
      - mailbox.md
      - rewind.md
      - middleware.md
      - events.md
      - models.md
      - usage.md
      - evaluation.md
      - mcp.md
      - a2a.md
  - Operating:
      - stores.md
      - deployment.md
      - cli.md
      - serve.md
      - inspector.md
      - tracing.md
  - Reference:
      - api.md
      - format.md
      - architecture.md
      - performance.md
      - reliability.md
