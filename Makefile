PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
OLDEST ?= python3.11
NEWEST ?= python3.14

.PHONY: demo test-quick test test-all upgrade-cases installs docs screenshot lint bench staging duroc dag scale soak ssh sweeps crashes fuzz clean

demo: $(VENV)/installed
	@env -u GRAMWAY_SITE $(BIN)/gramway run /bin/sh -c 'echo "Hello from job $$GLOBUS_GRAM_JOB_CONTACT"'

test-quick: $(VENV)/installed-test
	$(BIN)/pytest -n 2 tests/unit

test: $(VENV)/installed-test
	$(BIN)/pytest -n 4

test-all: $(VENV)/installed-packaging
	PATH="$(abspath $(BIN)):$$PATH" .ci/test-on $(OLDEST) lowest-direct
	PATH="$(abspath $(BIN)):$$PATH" .ci/test-on $(NEWEST) highest

# As root, in a git checkout. The commits are the first with a store, and the release.
upgrade-cases: $(VENV)/installed-test
	$(BIN)/python tests/cases/record_old_site.py 2988a4e
	$(BIN)/python tests/cases/record_old_site.py 214208b

installs: $(VENV)/installed-packaging
	PATH="$(abspath $(BIN)):$$PATH" .ci/installs

docs: $(VENV)/installed
	$(BIN)/python -m reference

screenshot: $(VENV)/installed-test
	$(BIN)/python -m reference.screenshot

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/installed-bench
	$(BIN)/python -m bench.speed --plot docs/speed.svg

staging duroc dag scale soak ssh: $(VENV)/installed
	$(BIN)/python -m bench.$@

sweeps: $(VENV)/installed-bench
	$(BIN)/python -m bench.sweeps

crashes: $(VENV)/installed
	$(BIN)/python -m bench.crashes 10000 1000
	SLURM=1 $(BIN)/python -m bench.crashes 200 60
	TOKENS=1 $(BIN)/python -m bench.crashes
	$(BIN)/python -m bench.array_crashes
	SLURM=1 $(BIN)/python -m bench.array_crashes 24 60

FUZZ_SECONDS ?= 600
fuzz: $(addprefix fuzz-,rsl gram gsi batch submit tokens)

fuzz-%: $(VENV)/installed-fuzz
	$(BIN)/python -m bench.fuzz $* -max_total_time=$(FUZZ_SECONDS)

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
