PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

.venv/installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

demo: .venv/installed
	rm -rf runs/demo
	$(BIN)/python -m experiments.draw_beetles runs/demo/photos
	$(BIN)/python -m bcn_keras.train --data=runs/demo/photos --workdir=runs/demo/run --image_size=112
	$(BIN)/python -m bcn_keras.export --workdir=runs/demo/run --export_dir=runs/demo/export

test: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
