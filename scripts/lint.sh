#!/usr/bin/env bash
# The static checks, for CI and for pre-commit.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/venv.sh dev,ray,s3
.venv/bin/ruff check .
.venv/bin/ruff format --check .
.venv/bin/mypy
.venv/bin/lint-imports
