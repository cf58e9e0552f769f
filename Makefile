PYTHON ?= python$(shell cat .python-version)
PEER ?= quix
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo demo-kafka test test-slow checks jars soak bench compiled servers

demo: $(INSTALLED)
	@$(BIN)/python -m examples.demo

demo-kafka: $(INSTALLED) servers
	@$(BIN)/python -m examples.demo_kafka

# On a new machine the downloads take minutes, so they run beside each other and beside the checks.
test:
	@$(MAKE) --no-print-directory -j2 $(INSTALLED) servers
	@$(MAKE) --no-print-directory -j2 checks jars

checks: compiled
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/pytest -q -n 4 --dist worksteal -m 'not slow'

test-slow: compiled servers
	$(BIN)/pytest -q -n 4 --dist worksteal -m slow

jars: $(INSTALLED)
	@$(BIN)/python -m testbed.prefetch

soak: compiled servers
	@$(BIN)/python -m tests.soak $(OPTIONS)

bench: compiled servers
	@$(BIN)/python -m benchmarks $(PEER) $(OPTIONS)

# An editable install is not compiled, so under PYTHONDONTWRITEBYTECODE every process would compile it anew.
compiled: $(INSTALLED)
	@$(BIN)/python -m compileall -q scd_stream

servers:
	@testbed/install-system-packages

$(INSTALLED): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[all,dev]'
	@touch $@
