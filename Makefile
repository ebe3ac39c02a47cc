PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: install demo test lint lock

install: $(READY)

$(READY): pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fleetd needs Python 3.11 or newer: make PYTHON=python3.11")'
	@$(PYTHON) -c 'import sys, importlib.util as u; sys.exit(not u.find_spec("ensurepip") and f"This Python cannot make a virtual environment. On Debian and Ubuntu: sudo apt install python3.{sys.version_info[1]}-venv")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements.lock
	$(BIN)/python -m pip install --quiet --no-build-isolation --constraint requirements.lock --editable .
	@echo > $@

demo: $(READY)
	@$(BIN)/fleetctl demo

test: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lock:
	uv pip compile --quiet --universal --python-version 3.11 --all-extras --no-annotate \
		--custom-compile-command "make lock" --output-file requirements.lock pyproject.toml

include $(wildcard tests/*/targets.mk)
