PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST := $(VENV)/lowest
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# A test that hangs for ten minutes fails, with the stack of each thread.
QUICK := --quiet --numprocesses 2 --dist loadfile --max-worker-restart 0 \
	-o faulthandler_timeout=600 -o faulthandler_exit_on_timeout=true

.PHONY: install extras demo test test-slow test-lowest lint bench

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	$(BIN)/python -m compileall -q zoo
	touch $@

# The tests of an extra skip without it. `make extras` adds the rest. Box2D is built where it has no wheel.
$(VENV)/.dev: $(VENV)/.installed
	$(INSTALL) --editable '.[dev,onnx,tune]'
	$(BIN)/python -c 'import Box2D' 2>/dev/null || { $(INSTALL) --upgrade swig setuptools wheel && \
		PATH="$(abspath $(BIN)):$$PATH" $(INSTALL) --no-build-isolation box2d-py; }
	touch $@

extras: $(VENV)/.extras

$(VENV)/.extras: $(VENV)/.dev
	$(INSTALL) --editable '.[atari,envpool,highway,minigrid,mlflow,panda,ray,trackio,wandb]'
	touch $@

demo: install
	$(BIN)/zoo train --algo sac --env FetchReach --seed 1
	run=$$(ls -dt logs/sac/FetchReach-v4_* | head -n 1) && $(BIN)/zoo inspect $$run && $(BIN)/zoo eval $$run --episodes 100

# In CI a test that skips fails, so every extra is installed there.
test: $(VENV)/$(if $(filter true,$(CI)),.extras,.dev)
	$(BIN)/pytest $(QUICK)

# The source packages of the installed SB3 and sb3-contrib, whose tests run through zoo.learn.
build/upstream/.downloaded: constraints.txt | $(VENV)/.installed
	rm -rf $(@D)
	$(BIN)/python -m pip download --quiet --no-deps --no-binary stable-baselines3,sb3-contrib --dest $(@D) \
		--constraint constraints.txt stable-baselines3 sb3-contrib
	touch $@

# RL Zoo needs older versions of some packages, so it has an environment of its own, which borrows the rest.
PURELIB := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
build/rl-zoo/.installed: constraints.txt | $(VENV)/.installed
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/python $(PURELIB) > "$$($(@D)/bin/python $(PURELIB))/borrowed.pth"
	$(@D)/bin/python -m pip install --quiet rl_zoo3==2.9.2 sb3-team-hf-integration==3.2
	touch $@

test-slow: $(VENV)/.extras build/upstream/.downloaded build/rl-zoo/.installed
	$(BIN)/pytest -m slow --numprocesses 2 --dist worksteal
	$(MAKE) test-lowest

# The quick tests, with each dependency at the lowest version that pyproject.toml allows. Those need Python 3.11.
test-lowest: $(LOWEST)/.installed
	CI= $(LOWEST)/bin/pytest $(QUICK)

$(LOWEST)/.installed: pyproject.toml
	python3.11 -m venv --clear $(LOWEST)
	sed -nE '/^dependencies/,/^]/s/^ *"([A-Za-z0-9_-]+)[^>]*>=([0-9.]+).*/\1==\2/p' pyproject.toml > $(LOWEST)/pins.txt
	$(LOWEST)/bin/python -m pip install --quiet --constraint $(LOWEST)/pins.txt --editable '.[dev]'
	touch $@

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	! grep -rnE "^ *(from|import) " --include=__init__.py zoo/*/  # an import there would be a cycle that the contracts miss

bench: $(VENV)/.extras
	$(BIN)/python -m benchmarks.run
