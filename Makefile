PYTHON ?= python3
BIN := .venv/bin
WITH_TE = PYTHONPATH=$$($(BIN)/python -m tools.releases)
PYTEST := $(BIN)/pytest -n2 --dist=loadgroup --no-loadscope-reorder

# The tests start hundreds of interpreters, and each would compile this package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test full lint fix newest matrix loops old-torch docs patches tree image-test
.PHONY: frameworks sweep layouts faults requeues pretrained full-size benchmark bundle

demo: .venv/installed
	$(BIN)/megatron-ckpt-fix selftest

quick: lint
	$(PYTEST) --sample -m "not job and not network"

test: lint
	$(PYTEST) --sample

full: lint
	$(PYTEST) -m "not release"  # The matrix runs the others, on this release too.
	$(MAKE) matrix loops frameworks old-torch sweep layouts faults requeues pretrained full-size
	$(MAKE) docs patches

# One fix: make fix NAME=shared-step-tensor
fix: .venv/installed
	@$(BIN)/python -m tools.fix -- "$(NAME)"

newest: .venv/installed
	$(BIN)/nox --session newest

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# RELEASES="0.16.1 0.21.0" runs only those.
matrix: .venv/installed
	$(BIN)/nox --reuse-venv=yes --stop-on-first-error -- $(RELEASES)

# The real training loops. RELEASES chooses here too.
loops: .venv/installed
	$(BIN)/nox --session loops -- $(RELEASES)

# FRAMEWORKS="verl swift" chooses some, and SAMPLE=1 one case. slime: SLIME=DIR SLIME_MEGATRON=DIR
frameworks: .venv/installed
	$(BIN)/nox --session frameworks -- $(FRAMEWORKS) $(if $(SAMPLE),--sample) \
		--slime="$(SLIME)" --megatron="$(SLIME_MEGATRON)"

# TESTS=FILE runs only that one.
old-torch: .venv/installed
	$(BIN)/nox --reuse-venv=yes --session old_torch -- $(TESTS)

docs: .venv/installed
	$(BIN)/python -m tools.tables

patches: .venv/installed
	$(BIN)/python -m tools.patches

# Any checkout: make tree TREE=DIR [SCENARIOS="native offload"]
tree: .venv/installed
	$(BIN)/nox --session tree -- "$(TREE)" $(SCENARIOS)

# CHECKOUT=DIR [COMMIT="A B"] builds commits of a real repository.
image-test: .venv/installed
	bash docker/test-image.sh

sweep: .venv/installed
	$(BIN)/nox --session sweep -- $(RELEASES)

# The named pairs of layouts, and a pair for each seed. SEEDS and RELEASES work as for `requeues`.
layouts: .venv/installed
	SEEDS=$(or $(SEEDS),24) $(BIN)/nox --session layouts -- $(RELEASES)

faults: .venv/installed
	$(BIN)/nox --session faults -- $(RELEASES)

# SEEDS=100 runs the first hundred seeds, and SEEDS=17-18 seed 17 alone. RELEASES chooses too.
requeues: .venv/installed
	SEEDS=$(or $(SEEDS),16) $(BIN)/nox --session requeues -- $(RELEASES)

pretrained: .venv/installed
	$(BIN)/nox --session pretrained

full-size: .venv/installed
	$(BIN)/python -m tools.full_size

benchmark: .venv/installed
	$(BIN)/python benchmarks/startup.py
	$(WITH_TE) $(BIN)/python benchmarks/load_memory.py
	$(BIN)/python benchmarks/save_and_load.py
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/tracing.py
	$(BIN)/python benchmarks/plain.py
	$(BIN)/python benchmarks/listing.py
	$(BIN)/python benchmarks/layouts.py
	$(BIN)/nox --session offline

# For an offline GPU machine. ARCH=aarch64 names its processor, if that is not x86_64.
bundle: .venv/installed
	$(BIN)/python -m tools.bundle.build build/bundle $(if $(ARCH),--architecture=$(ARCH))

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 megatron-core==0.16.1 einops --editable '.[dev]'
	touch $@
