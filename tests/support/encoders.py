"""Tiny random embedders and rerankers, saved by sentence-transformers."""

import json

import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.checkpoints import save_with_random_weights
from tests.support.shapes import VOCAB_SIZE

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEXTS = [
    "a",
    "the quick brown fox jumps over the lazy dog",
    "Über naïve cafés: 日本語 and emoji 🙂.",
    "they rest in the shade of a tree, and then go on. " * 5,
]
_USUAL = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 151,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 402,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
_SETTINGS = {
    "modernbert": {
        "num_hidden_layers": 4,
        "local_attention": 22,
        "cls_token_id": 0,
        "sep_token_id": 2,
        "classifier_pooling": "mean",
    },
    "qwen3": {"num_key_value_heads": 1, "head_dim": 24},
    "xlm-roberta": {"type_vocab_size": 1},
}


def save_tiny_encoder(folder, model_type, head="", **overrides):
    """`head` is the end of the name of one of transformers' automatic classes."""
    torch.manual_seed(0)
    settings = _USUAL | _SETTINGS.get(model_type, {}) | {"num_labels": 1} | overrides
    if model_type == "distilbert":
        settings["hidden_dim"] = settings.pop("intermediate_size")
    config = transformers.AutoConfig.for_model(model_type, **settings)
    kind = getattr(transformers, f"AutoModel{head}")
    save_with_random_weights(kind.from_config(config, dtype=torch.float32), folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    second = int(model_type == "bert")
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<pad> $A </s>", f"<pad> $A </s> $B:{second} </s>:{second}", [("<pad>", 0), ("</s>", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * second]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_input_names": names}
    settings |= {"pad_token": "<s>", "eos_token": "</s>", "model_max_length": 400}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_tiny_embedder(folder, model_type, mode="mean", dense=False, pools_prompt=True, **more):
    stages = [modules.Transformer(str(save_tiny_encoder(folder / "base", model_type)))]
    stages.append(modules.Pooling(72, mode, include_prompt=pools_prompt))
    if dense:
        stages.append(modules.Dense(stages[1].get_embedding_dimension(), 37))
    model = SentenceTransformer(modules=[*stages, modules.Normalize()], device="cpu", **more)
    model.save(str(folder / "embedder"), create_model_card=False)
    return folder / "embedder"


def vectors(llm, texts, **options):
    return [result.outputs.embedding for result in llm.embed(texts, **options)]


def scores(llm, query, documents, **options):
    return [result.outputs.score for result in llm.score(query, documents, **options)]
