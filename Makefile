# Debian's build needs a sixth less CPU time than one without profile-guided optimisation, such as
# pyenv's. The tests need its venv module and its headers.
ifneq ($(and $(CI),$(wildcard /usr/lib/python3.11/ensurepip),$(wildcard /usr/include/python3.11)),)
PYTHON ?= /usr/bin/python3.11
endif
PYTHON ?= python3
BIN := .venv/bin
TOOLS := $(or $(XDG_DATA_HOME),$(HOME)/.local/share)/decamp/tools/bin
# One for each core, from three to six.
WORKERS ?= $(shell cores=$$(nproc); echo $$((cores < 3 ? 3 : cores > 6 ? 6 : cores)))

.PHONY: demo test lint docs transcripts programs

demo: programs
	@$(BIN)/decamp demo

# Much of the time goes on waiting, and the tests of a file share their servers.
# They start thousands of interpreters, which must not each compile the same files.
PYTEST = PATH="$(TOOLS):$$PATH:/usr/sbin:$(CURDIR)/build/servers/bin" PYTHONDONTWRITEBYTECODE= \
	$(BIN)/pytest --numprocesses=$(WORKERS) --dist=loadfile --no-loadscope-reorder

# A Kubernetes cluster takes the processor from whatever runs beside it, so those tests run alone.
test: programs .venv/.dev
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	$(PYTEST) --ignore=tests/pods
	$(PYTEST) tests/pods
endif

# mypy and import-linter need to see the folders where the wheel puts them.
lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	tree=$$(mktemp -d) && trap 'rm -rf "$$tree"' EXIT && mkdir "$$tree/decamp" && \
	ln -s "$$PWD"/app/* $(foreach part,events rules policy executors simulator,"$$PWD/$(part)") "$$tree/decamp" && \
	MYPYPATH="$$tree" $(BIN)/mypy --strict -p decamp && \
	PYTHONPATH="$$tree" $(BIN)/lint-imports --no-cache

# The reference pages that are generated from the code.
docs: .venv/.dev
	$(BIN)/python docs/reference

# Records what the core does and which names are public, for `git diff` to show what has changed.
transcripts: .venv/.dev
	RECORD_TRANSCRIPTS=1 $(BIN)/pytest --quiet tests/transcripts tests/upgrades/test_surface.py

# Much works without CRIU, so a failure here only says what to install.
programs: .venv/.installed
	@$(BIN)/decamp setup >/dev/null || echo "Going on with what there is." >&2

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	echo "decamp needs Python 3.11 or newer, and '$(PYTHON)' is older or missing." >&2; \
	echo "Install one, then name it: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -m venv .venv >/dev/null || { rm -rf .venv; \
	echo "Python cannot make a virtual environment. On Debian or Ubuntu: apt install python3-venv" >&2; exit 1; }

.venv/.installed: pyproject.toml $(wildcard executors/cuda/preload/* executors/pods/*.c) | $(BIN)/pip
	@echo "Installing decamp in .venv..."
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/.dev: .venv/.installed
	@echo "Installing the test tools in .venv..."
	@$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@
