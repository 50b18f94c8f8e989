# Each target first sets up .venv, which needs only a Python 3 with venv, or uv.
BIN := .venv/bin
READY := .venv/.ready
UV := $(or $(shell command -v uv),.tools/bin/uv)
PYTEST := $(BIN)/pytest --numprocesses=logical --dist=loadfile

.PHONY: demo test lint examples docs reference lowest lock

demo: $(READY)
	$(BIN)/python examples/demo.py

test: $(READY)
	$(PYTEST) -m "not examples and not slow"

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

examples: $(READY)
	$(PYTEST) -m examples

docs: $(READY)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

reference: $(READY)
	$(PYTEST) -m slow

lowest: $(READY)
	$(UV) venv --clear --python $(BIN)/python build/lowest
	$(UV) pip install --quiet --python build/lowest/bin/python --resolution lowest-direct --editable .
	$(UV) pip install --quiet --python build/lowest/bin/python pytest hypothesis
	build/lowest/bin/python -m pytest tests/test_dependencies.py
	build/lowest/bin/python examples/demo.py

lock: $(READY)
	$(UV) pip compile --quiet --universal --python-version 3.12 --no-annotate --no-header \
		--python $(BIN)/python --group dev --output-file constraints.txt pyproject.toml

# uv stops at pyenv's inactive shims, so pyenv's real interpreters go first. If none fits, uv downloads one.
$(READY): pyproject.toml constraints.txt | $(UV)
	PATH="$$(printf '%s:' "$${PYENV_ROOT:-$$HOME/.pyenv}"/versions/3.1[23]*/bin)$$PATH" \
		$(UV) venv --allow-existing --python '>=3.12,<3.14' .venv
	$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints.txt --editable . --group dev
	touch $@

.tools/bin/uv:
	python3 -m venv .tools
	.tools/bin/pip install --quiet 'uv>=0.8'
