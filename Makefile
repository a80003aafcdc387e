VENV ?= .venv
PYTHON ?= python$(shell cat .python-version)
PEERS := .venv-peers
SETUP := requirements.txt pyproject.toml .python-version launch/setup.sh

.PHONY: quickstart test test-long lint install peers benchmark benchmark-gpu

quickstart: install
	$(VENV)/bin/python -m mrfpn_jax.main --config=configs/quickstart.py

# Compiling keeps only one core busy, so two files run at a time.
test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder $(TESTS)

test-long:
	$(MAKE) test TESTS="-m long"

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	shellcheck --external-sources launch/*.sh .ci/run

benchmark: install peers
	$(VENV)/bin/python -m benchmarks.speed
	$(VENV)/bin/python -m benchmarks.data

benchmark-gpu: install peers
	$(VENV)/bin/python -m benchmarks.speed --device gpu --minutes 9.5

install: $(VENV)/.installed

# PyTorch, effdet and TensorFlow, kept apart so that the tests show we run without them.
peers: $(PEERS)/.installed

$(VENV)/.installed: $(SETUP)
	launch/setup.sh $(VENV)
	@touch $@

$(VENV)/.dev: $(SETUP)
	launch/setup.sh $(VENV) dev
	@touch $@ $(VENV)/.installed

# uv installs these 8 GB in one minute, where pip takes eight.
$(PEERS)/.installed: $(SETUP) tests/peers/requirements.txt
	$(PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/pip install --quiet uv
	$(PEERS)/bin/uv pip install --quiet --no-cache --python $(PEERS) \
		--editable ".[prepare]" --requirements tests/peers/requirements.txt
	@touch $@
