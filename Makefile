PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
READY = $(VENV)/installed

.PHONY: run test lint bench schema

run: $(READY)  ## Compare a chain, a residual and a dense network on handwritten digits
	$(BIN)/python examples/make_data.py out
	$(BIN)/gramian rank examples/chain.json examples/residual.json examples/dense.yaml \
		--by potential --data out/digits.csv --label digit --html out/report.html

test: $(READY)
	OMP_NUM_THREADS=2 OPENBLAS_THREAD_TIMEOUT=4 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n 2 --dist loadfile

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(READY)  ## Every area, or some: make bench AREAS="kernels sparse"
	$(BIN)/python -m benchmarks $(AREAS)

schema: $(READY)
	$(BIN)/python -c "import gramian, json; print(json.dumps(gramian.graph_schema(), indent=1))" > schema/graph-1.json

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@
