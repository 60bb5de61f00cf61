# The checks of `make lint`, with the pinned tools in .venv: run `make venv` first.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: system
        types: [python]
      - id: lint-imports
        name: import directions
        entry: .venv/bin/lint-imports
        language: system
        files: ^(mnlaunch/|pyproject\.toml$)
        pass_filenames: false
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^mnlaunch/
        pass_filenames: false
        stages: [pre-push]

default_install_hook_types: [pre-commit, pre-push]
