PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
TOOLS := .tools
PROTOS := $(wildcard proto/actserve/*/*.proto)
export PATH := $(abspath $(BIN)):$(abspath $(TOOLS)/bin):$(PATH)

.PHONY: setup demo test test-slow test-gpu lint format proto check-proto

setup: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/actserve demo

test: setup
	$(BIN)/pytest --numprocesses 2

test-slow: setup
	$(BIN)/pytest -m slow --timeout 3600

test-gpu: setup
	$(BIN)/pytest -m gpu

lint: setup check-proto
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto

format: setup
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

# Generated code demands a protobuf at least as new as its generator, so an old generator has an environment of its own.
$(TOOLS)/protoc/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet grpcio-tools==1.71.2 mypy-protobuf==3.6.0
	touch $@

generate = PATH=$(abspath $(TOOLS)/protoc/bin):"$$PATH" python -m grpc_tools.protoc --proto_path=proto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) $(PROTOS)

proto: $(TOOLS)/protoc/.installed
	$(call generate,proto)

check-proto: $(TOOLS)/protoc/.installed
	rm -rf $(TOOLS)/generated && mkdir $(TOOLS)/generated
	$(call generate,$(TOOLS)/generated)
	diff --recursive --exclude='*.proto' --exclude='__*' --exclude=py.typed $(TOOLS)/generated/actserve proto/actserve
