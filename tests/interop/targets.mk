LLAMA := .cache/llama
GGUF ?= $(LLAMA)/smollm2.gguf
LLAMA_SERVER ?= $(or $(shell command -v llama-server),$(LLAMA)/conda/bin/llama-server)

.PHONY: llama litellm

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

# Trees through a real LiteLLM proxy, in front of the stand-in.
litellm: $(READY) .cache/litellm/.ready
	LITELLM="$(CURDIR)/.cache/litellm/bin/litellm" $(BIN)/pytest tests/interop/litellm_proxy.py

.cache/litellm/.ready:
	$(PYTHON) -m venv .cache/litellm
	.cache/litellm/bin/python -m pip install --quiet 'litellm[proxy]==1.108.22'
	@touch $@
