# Every target builds the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo install test soak lint faiss-gpu

demo: install
	$(BIN)/cxrflow demo

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

soak: $(VENV)/.installed-dev
	CXRFLOW_SOAK=1 $(BIN)/python -m pytest --numprocesses 2 tests/faults $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The two builds share file names, so one must go before the other comes.
faiss-gpu: install
	$(BIN)/pip uninstall --yes faiss-cpu
	$(BIN)/pip install faiss-gpu

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
