PYTHON ?= python3
BIN = .venv/bin
# Prints the version, or fails if it is too old.
VERSION = import sys; v = "%d.%d" % sys.version_info[:2]; \
	print(v) if sys.version_info >= (3, 11) else \
	sys.exit("error: this is Python %s, and 3.11 or later is needed. Try: make PYTHON=python3.11 $(MAKECMDGOALS)" % v)
# Colab's Python, like Debian's, lacks ensurepip. There the machine's pip installs the venv's.
VENV = if $(PYTHON) -c 'import ensurepip' 2>/dev/null; then $(PYTHON) -m venv --clear .venv; else \
	$(PYTHON) -m venv --clear --without-pip .venv && $(PYTHON) -m pip --python $(BIN)/python install --quiet pip || \
	{ echo "error: without ensurepip, pip 22.3 or later has to set up .venv, and it failed. Try: apt install python$$want-venv" >&2; exit 1; }; fi

.PHONY: run test check

run: .venv/installed
	$(BIN)/python cope.py --env webshop $(ARGS)

# The tests' models are too small to use a second thread, but two processes do help.
test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

check: .venv/checkers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/checkers: .venv/installed Makefile
	$(BIN)/python -m pip install --quiet ruff==0.17.8 mypy==2.5.0 types-tqdm
	touch $@

# An existing .venv is kept if it works, unless PYTHON names another version.
.venv/installed: requirements.txt
	@have=$$($(BIN)/python -c 'import pip; $(VERSION)' 2>/dev/null); \
	if [ -z "$$have" ] || [ "$(origin PYTHON)" != file ]; then \
		want=$$($(PYTHON) -c '$(VERSION)') || exit 1; \
		[ "$$have" = "$$want" ] || { echo "Making .venv with Python $$want"; $(VENV); }; \
	fi
	$(BIN)/python -m pip install -r requirements.txt
	touch $@
