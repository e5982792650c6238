PYTHON ?= python3
BIN := .venv/bin
NPM_FLAGS := --engine-strict --no-package-lock --no-audit --no-fund --loglevel error

.PHONY: demo test lint lint-page docs bench node-tools

demo: .venv/base
	@$(BIN)/gravity demo --model "$(MODEL)" --base-url "$(BASE_URL)"

test: .venv/dev
	$(BIN)/pytest -q -rs -n auto --maxprocesses 4 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/dev
	$(BIN)/mkdocs build --strict

bench: .venv/dev
	$(BIN)/python -m benchmarks $(ARGS)

# The inspector's JavaScript and CSS. It needs `make node-tools`.
lint-page:
	node_modules/.bin/biome ci --error-on-warnings
	node_modules/.bin/tsc

# pyright, the page's checkers and the AG-UI client. --engine-strict refuses a Node.js that is older than package.json requires.
node-tools:
	npm install $(NPM_FLAGS)
	npm install $(NPM_FLAGS) --prefix tests/web/client

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/base: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[dev]"
	@touch $@ .venv/base
