PYTHON ?= python3
BIN := .venv/bin
LAYER_TESTS := tests/layers tests/losses tests/ops

# Into the environment $(1). uv takes a quarter of pip's time.
install = "$(CURDIR)/.uv/bin/uv" pip install --quiet --python $(1)

.PHONY: demo test test-layers test-install lint

# Python compiles the modules that it imports, once. To compile them all would take minutes.
unexport PYTHONDONTWRITEBYTECODE

# The two workers' thread pools would only spin against each other.
test test-layers: export OPENBLAS_NUM_THREADS = 1
test test-layers: export TF_NUM_INTRAOP_THREADS = 1

.uv/bin/uv:
	$(PYTHON) -m venv .uv
	.uv/bin/pip install --quiet --disable-pip-version-check uv

.venv/installed: requirements.txt pyproject.toml | .uv/bin/uv
	$(PYTHON) -m venv .venv
	$(call install,.venv) -r requirements.txt
	$(call install,.venv) --no-deps --no-build-isolation --editable .
	$(BIN)/python -c "import bcn_keras.api, keras_hub" 2>/dev/null
	touch $@

demo: .venv/installed
	rm -rf runs/demo
	$(BIN)/python -m experiments.draw_beetles runs/demo/photos
	$(BIN)/python -m bcn_keras.train --data=runs/demo/photos --workdir=runs/demo/run --recipe=quick --image_size=112
	$(BIN)/python -m bcn_keras.export --workdir=runs/demo/run --export_dir=runs/demo/export

test: .venv/installed
	$(BIN)/python -m pytest -n 2 --dist worksteal

# Unpinned on purpose. Keras has a folder of its own, so that it can go in front of .venv's.
.newest/installed: .venv/installed
	$(PYTHON) -m venv .newest
	$(call install,.newest) --upgrade keras jax hypothesis pytest pytest-xdist \
		pillow psutil scikit-learn tqdm
	$(call install,.newest) --upgrade --no-deps --target .newest/keras keras
	touch $@

# On the newest Keras, which keras-cv cannot use: with TensorFlow, and with JAX alone.
test-layers: .newest/installed
	PYTHONPATH=$(CURDIR)/.newest/keras $(BIN)/python -m pytest -n 2 $(LAYER_TESTS)
	KERAS_BACKEND=jax JAX_DISABLE_MOST_OPTIMIZATIONS=1 .newest/bin/python -m pytest -n 2 $(LAYER_TESTS)

# The wheel with no pins, in an empty environment outside the checkout, as users get it.
test-install: .venv/installed
	set -e; scratch=$$(mktemp -d); trap 'rm -rf "$$scratch"' EXIT; \
	$(BIN)/python -m build --wheel --no-isolation --outdir "$$scratch" >/dev/null; \
	cd "$$scratch"; $(PYTHON) -m venv env; $(call install,./env) *.whl; \
	env/bin/python "$(CURDIR)/tests/installed.py"

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
