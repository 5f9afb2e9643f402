PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint bench crashes fuzz clean

demo: $(VENV)/installed
	@env -u GRAMWAY_SITE $(BIN)/gramway run /bin/sh -c 'echo "Hello from job $$GLOBUS_GRAM_JOB_CONTACT"'

test: $(VENV)/installed-test
	$(BIN)/pytest -n 3

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed
	$(BIN)/python -m bench.job_run

crashes: $(VENV)/installed
	$(BIN)/python -m bench.crashes

FUZZ_SECONDS ?= 600
fuzz: $(VENV)/installed-fuzz
	for target in rsl gram gsi; do \
	  $(BIN)/python -m bench.fuzz $$target -max_total_time=$(FUZZ_SECONDS) || exit; done

clean:
	rm -rf $(VENV) build dist *.egg-info .*_cache

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("gramway needs Python 3.11 or later; name one with PYTHON=...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: setup.cfg pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

$(VENV)/installed-%: $(VENV)/installed
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[$*]'
	@touch $@
