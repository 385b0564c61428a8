# `pre-commit install` hooks these before a push: the tests take too long for every commit.
default_install_hook_types: [pre-push]
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: scripts/lint.sh
        language: system
        pass_filenames: false
      - id: test
        name: tests
        entry: ./test.sh
        language: system
        pass_filenames: false
