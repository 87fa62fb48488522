PYTHON ?= python3
BIN = .venv/bin

.PHONY: run test

run: .venv/installed
	$(BIN)/python cope.py --env webshop $(ARGS)

test: .venv/installed
	$(BIN)/python -m pytest $(ARGS)

.venv/installed: requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -r requirements.txt
	touch $@
