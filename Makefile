# Each target creates .venv if it needs it. To use the active environment instead: make TARGET VENV=
VENV ?= .venv
# The Python to create it with: that of .python-version, for which every extra has a build, or else python3.
# python3 is resolved outside the checkout, where pyenv does not apply .python-version.
FIND_PYTHON = -c 'import sys; print(sys.executable)' 2>/dev/null
PYTHON ?= $(if $(VENV),$(shell python$$(cat .python-version) $(FIND_PYTHON) || (cd / && python3 $(FIND_PYTHON))),python3)
# The install arguments for torch, as in TORCH='torch --torch-backend=cpu'.
TORCH ?= torch
OUTPUT ?= outputs
# Additional overrides for each sweep, as in ARGS="'seed=range(30)' workers=4".
ARGS ?=
# The commit that compare-release compares the working tree with.
COMMIT ?=

RUN = $(if $(VENV),$(VENV)/bin/python,$(PYTHON))
BASE = $(if $(VENV),$(VENV)/.base)
# $(call EXTRAS,a b) are the prerequisites that install the extras a and b of pyproject.toml.
EXTRAS = $(if $(VENV),$(addprefix $(VENV)/.extra-,$(1)))
DEV = $(call EXTRAS,dev)
PEERS = .venv-peers
MULTI_AGENT_PEERS = .venv-multi-agent-peers
SWEEP = $(RUN) -m grouplearn "output_dir=$(OUTPUT)" $(ARGS)
REPORT = $(RUN) -m grouplearn.report "$(OUTPUT)"

.PHONY: paper-tables verdicts lunar-lander teacher mario mario-short benchmark report test lint docs compare-release
.PHONY: bench bench-features bench-multi-agent bench-pixels gpu-check install install-box2d install-mario

paper-tables: $(BASE)
	$(SWEEP) +experiment=paper_tables
	$(REPORT)

verdicts: $(call EXTRAS,box2d)
	$(RUN) -m grouplearn "output_dir=$(OUTPUT)/verdicts" $(ARGS) +experiment=verdicts
	$(RUN) -m grouplearn.report "$(OUTPUT)/verdicts"

lunar-lander: $(call EXTRAS,box2d)
	$(SWEEP) +experiment=cs_dqn_lunar_lander
	$(REPORT)

teacher: $(BASE)
	$(RUN) -m grouplearn "output_dir=$(OUTPUT)/teachers" $(ARGS) +experiment=teachers
	$(SWEEP) +experiment=teacher
	$(REPORT)

mario: $(call EXTRAS,mario)
	$(SWEEP) +experiment=mario
	$(REPORT)

mario-short: $(call EXTRAS,mario)
	$(SWEEP) +experiment=mario_short
	$(REPORT)

benchmark: $(call EXTRAS,box2d minatar mujoco)
	$(RUN) -m grouplearn "output_dir=$(OUTPUT)/benchmark" $(ARGS) +experiment=benchmark
	$(RUN) -m grouplearn.report "$(OUTPUT)/benchmark"

report: $(BASE)
	$(REPORT)

# These two extras may need a compiler. Without one, their tests are skipped.
test: $(DEV)
	-@$(MAKE) --silent --keep-going install-box2d install-mario
	$(RUN) -m pytest -q -n auto

lint: $(DEV)
	$(RUN) -m ruff check
	$(RUN) -m ruff format --check
	$(RUN) -m mypy
	$(RUN) -m benchmarks.release_manifest --check
	$(RUN) -c "from importlinter.cli import lint_imports_command; lint_imports_command()" --no-cache --no-logo

docs: $(BASE)
	$(RUN) -c "from grouplearn.config.help import format_options_markdown; print(format_options_markdown(), end='')" > docs/options.md

compare-release: $(call EXTRAS,dev box2d mario)
	$(RUN) -m benchmarks.compare_release $(COMMIT)

bench: $(call EXTRAS,box2d mujoco) $(PEERS)/.installed
	$(RUN) -m benchmarks.gemm
	$(RUN) -m benchmarks.peers $(PEERS)/bin/python

bench-features: $(call EXTRAS,dev box2d mario)
	$(RUN) -m benchmarks.features
	$(RUN) -m benchmarks.breakdown
	$(RUN) -m benchmarks.plugins

bench-multi-agent: $(DEV) $(MULTI_AGENT_PEERS)/.installed
	$(RUN) -m benchmarks.multi_agent $(MULTI_AGENT_PEERS)/bin/python

bench-pixels: $(call EXTRAS,dev box2d mario)
	$(RUN) -m benchmarks.pixels
	$(RUN) -m benchmarks.games
	$(RUN) -m benchmarks.mario
	$(RUN) -m benchmarks.mario_memory

gpu-check: $(call EXTRAS,dev box2d mario)
	$(RUN) -m benchmarks.gpu_check

install: $(BASE)
install-box2d: $(call EXTRAS,box2d)
install-mario: $(call EXTRAS,mario)

# The version is checked first, because an environment cannot change its Python after it is created.
CHECK_VERSION = -c 'import sys; sys.exit(sys.version_info < (3, 14))'
VERSION_ERROR = grouplearn needs Python 3.14 or later
INSTALL = $(RUN) -m uv pip install --quiet --system-certs --compile-bytecode

$(VENV)/bin/python:
	@$(PYTHON) $(CHECK_VERSION) || { echo "$(VERSION_ERROR). Select one, as in: make PYTHON=python3.15"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(VENV)/bin/python
	@$(RUN) $(CHECK_VERSION) || { echo "$(VERSION_ERROR), and $(VENV) has an older one. Remove that directory."; exit 1; }
	@$(RUN) -m pip --version >/dev/null 2>&1 || $(RUN) -m ensurepip
	$(RUN) -m pip install --quiet --upgrade uv
	$(INSTALL) --python $(RUN) $(TORCH)
	$(INSTALL) --python $(RUN) -e .
	@touch $@

$(VENV)/.extra-%: $(VENV)/.base
	$(INSTALL) --python $(RUN) -e '.[$*]'
	@touch $@

$(PEERS)/.installed: | $(BASE)
	$(PYTHON) -m venv $(PEERS)
	$(INSTALL) --python $(PEERS) $(TORCH)
	$(INSTALL) --python $(PEERS) stable-baselines3 sb3-contrib rejax gymnax 'rltools[mkl]' 'gymnasium[box2d,mujoco]'
	@touch $@

# BenchMARL's requirements are listed here without av<14, which only writes videos and has no build for this Python.
$(MULTI_AGENT_PEERS)/.installed: | $(BASE)
	$(PYTHON) -m venv $(MULTI_AGENT_PEERS)
	$(INSTALL) --python $(MULTI_AGENT_PEERS) $(TORCH) torchvision
	$(INSTALL) --python $(MULTI_AGENT_PEERS) 'torchrl<0.12' tqdm hydra-core mpe2 jaxmarl
	$(INSTALL) --python $(MULTI_AGENT_PEERS) --no-deps benchmarl==1.5.2
	@touch $@
