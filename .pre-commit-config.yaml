# The hooks run the project's own versions of the tools, as .ci/run does.
repos:
  - repo: local
    hooks:
      - { id: ruff-check, name: ruff check, entry: uv run ruff check --fix, language: system, types_or: [python, pyi] }
      - { id: ruff-format, name: ruff format, entry: uv run ruff format, language: system, types_or: [python, pyi] }
      - { id: mypy, name: mypy, entry: uv run mypy, language: system, types: [python], pass_filenames: false }
      - { id: imports, name: import layers, entry: uv run lint-imports, language: system, types: [python], pass_filenames: false }
