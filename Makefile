PYTHON ?= python3
BIN := .venv/bin
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
# These folders' tests start no Ray cluster and time nothing, so two can run at once.
WITHOUT_RAY := tests/patches tests/placement

.PHONY: install model clients demo check lint test test-long configs constraints overrides

install: .venv/.installed

# Bytecode is compiled now, or every process of an engine would compile vLLM again.
.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/uv || { $(PYTHON) -m venv .venv && $(BIN)/pip install --quiet --constraint constraints.txt uv; }
	$(BIN)/uv pip install --quiet --compile-bytecode --python .venv --constraint constraints.txt \
		--editable '.[serve]' --group dev
	touch $@

model: install
	$(BIN)/python -c 'from rigserve.models import fetch_model; fetch_model("$(DEMO_MODEL)")'

# The coding agents that the long tests run, from their makers' packages. This needs npm.
clients: .clients/.installed

.clients/.installed: | install
	npm install --silent --prefix .clients @anthropic-ai/claude-code@2.1.358 @openai/codex@0.177.3 opencode-ai@1.19.5
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .clients/aider
	$(BIN)/uv pip install --quiet --python .clients/aider aider-chat==0.86.2
	touch $@

demo: install
	@$(BIN)/rigserve demo --once

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --quiet .
	$(BIN)/mypy
	$(BIN)/lint-imports

check: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -ra -n 2 --dist worksteal -m 'not engine and not alone and not interpreted and not long'

test: check model
	$(BIN)/pytest -q -ra -n 2 --dist loadfile -m '(interpreted or engine or alone) and not long' $(WITHOUT_RAY)
	$(BIN)/pytest -q -ra --durations=8 -m '(engine or alone) and not long' $(addprefix --ignore=,$(WITHOUT_RAY))

test-long: model clients
	$(BIN)/pytest -q -ra --durations=8 -n 2 --dist loadfile -m 'long and not alone'
	$(BIN)/pytest -q -ra --durations=8 -m 'long and alone'

configs: install
	$(BIN)/python -m scripts.write_ray_configs

overrides: install
	$(BIN)/python -m scripts.vllm_overrides >overrides.new
	mv overrides.new tests/patches/vllm_overrides.json

constraints:
	$(BIN)/uv pip install --upgrade --python .venv --editable '.[serve]' --group dev
	{ head -n 1 constraints.txt; $(BIN)/uv pip freeze --python .venv --exclude-editable --exclude pip; } >constraints.new
	mv constraints.new constraints.txt
