PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test lint pytest timings bench installs suites gpu

demo: .venv/installed
	$(BIN)/tire demo

test: .venv/installed-test
	$(MAKE) --jobs 2 lint pytest

lint: .venv/installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/installed-test
	$(BIN)/pytest --numprocesses 2

gpu: .venv/installed-test
	$(BIN)/python -c "from tire_torchrl.envs.factory import resolve_device; resolve_device('cuda')"
	$(BIN)/pytest --numprocesses auto --maxprocesses 8
	$(BIN)/python tests/benchmarks/gpu.py
	$(INSTALL) navix "jax[cuda13]"
	$(BIN)/python tests/benchmarks/jax_peer.py 1 64

timings: .venv/installed
	$(BIN)/python tests/benchmarks/bonus.py
	$(BIN)/python tests/benchmarks/commands.py
	$(BIN)/python tests/benchmarks/report.py
	$(BIN)/python tests/benchmarks/startup.py

bench: timings .venv/installed-bench
	$(INSTALL) --no-deps rllte-core  # it pins an old matplotlib, which its bonuses do not use
	$(BIN)/python tests/benchmarks/engine.py
	$(BIN)/python tests/benchmarks/ppo.py
	$(BIN)/python tests/benchmarks/jax_peer.py
	$(BIN)/python tests/benchmarks/dqn.py
	$(BIN)/python tests/benchmarks/learned.py
	$(BIN)/python tests/benchmarks/pretrain.py
	$(BIN)/python tests/benchmarks/workers.py

suites: .venv/installed-suites
	$(BIN)/python tests/benchmarks/suites.py

installs: .venv/installed-bench
	$(BIN)/python tests/benchmarks/installs.py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) "pip>=25.1"
	$(INSTALL) --editable .
	touch $@

.venv/installed-%: .venv/installed
	$(INSTALL) --group $*
	touch $@
