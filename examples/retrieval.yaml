# Three models in one server, for examples/retrieval.py.
models:
  - {model: HuggingFaceTB/SmolLM2-360M-Instruct, served-model-name: chat}
  - {model: sentence-transformers/all-MiniLM-L6-v2, served-model-name: embed}
  - {model: cross-encoder/ms-marco-MiniLM-L6-v2, served-model-name: rerank}
