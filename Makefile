PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint requirements-dev.txt
unexport PYTHONDONTWRITEBYTECODE  # the tests start hundreds of processes

.PHONY: demo test test-slow lint docs bench pins

demo: .venv/.core  ## The main jobs, in a temporary home, with no key
	$(BIN)/python examples/tour.py
	$(BIN)/python examples/overnight.py
	$(BIN)/python examples/wrapped.py

test: .venv/.dev  ## The quick tests. Those whose server, browser or sandbox is not installed are skipped, with the reason
	$(BIN)/python -m pytest --quiet --numprocesses 3 --dist worksteal

test-slow: .venv/.dev  ## The rest: slow tests, the real coding agents, clean installs and soaks
	$(BIN)/python -m pytest --quiet --numprocesses 3 --dist worksteal -m slow
	$(BIN)/python -m pytest --quiet -m "install or soak"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev  ## Make docs/api and docs/settings.md again from the source
	$(BIN)/python scripts/api_reference.py
	$(BIN)/python scripts/settings_page.py

bench: .venv/.dev  ## The figures in the docs
	$(BIN)/python -m benchmarks.steps
	$(BIN)/python -m benchmarks.step_profile
	$(BIN)/python -m benchmarks.over_http
	$(BIN)/python -m benchmarks.crowd
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.endurance
	$(BIN)/python -m benchmarks.kills
	$(BIN)/python -m benchmarks.noise
	$(BIN)/python -m benchmarks.noise_clock
	$(BIN)/python -m benchmarks.examples
	$(BIN)/python -m benchmarks.snapshots
	$(BIN)/python -m benchmarks.shortcuts
	$(BIN)/python -m benchmarks.large_suite
	$(BIN)/python -m benchmarks.tasks
	$(BIN)/python -m benchmarks.gateway
	$(BIN)/python -m benchmarks.page

pins:  ## Pin the development versions again. It needs uv
	uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate \
		--all-extras --group dev pyproject.toml --output-file requirements-dev.txt

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.core: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(INSTALL) --editable ".[web]"
	touch $@

.venv/.dev: .venv/.core
	$(INSTALL) --requirement requirements-dev.txt
	touch $@
