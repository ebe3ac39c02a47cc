LLAMA := .cache/llama
GGUF ?= $(LLAMA)/smollm2.gguf
LLAMA_SERVER ?= $(or $(shell command -v llama-server),$(LLAMA)/conda/bin/llama-server)

.PHONY: llama

# A tool round trip through llama.cpp's /v1/messages. For a model of your own: make llama GGUF=path/to/model.gguf
llama: $(READY) $(filter $(LLAMA)/%,$(LLAMA_SERVER) $(GGUF))
	$(BIN)/python -m tests.interop.llama.round_trip "$(LLAMA_SERVER)" "$(GGUF)"

$(LLAMA)/conda/bin/llama-server:
	@command -v micromamba >/dev/null || { echo "Put llama-server on PATH, or install micromamba to fetch it." >&2; exit 1; }
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(LLAMA)/conda" --channel conda-forge 'llama.cpp=*=cpu*'

$(LLAMA)/venv/.ready:
	$(PYTHON) -m venv $(LLAMA)/venv
	$(LLAMA)/venv/bin/python -m pip install --quiet gguf huggingface-hub ml-dtypes safetensors
	@touch $@

$(LLAMA)/smollm2.gguf: tests/interop/llama/convert.py tests/interop/llama/template.jinja $(LLAMA)/venv/.ready
	$(LLAMA)/venv/bin/python tests/interop/llama/convert.py $(LLAMA)/source $@.part
	mv $@.part $@
