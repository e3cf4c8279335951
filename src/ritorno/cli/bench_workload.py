"""The flags of `bench serve` that choose its prompts, and the bodies that follow from them."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ritorno.core.errors import ConfigError
from ritorno.core.fields import flag_name, json_object

if TYPE_CHECKING:
    from ritorno.bench.datasets import Sample
    from ritorno.bench.images import RandomImages
    from ritorno.checkpoint.checkpoint import Checkpoint

ROUTES = {
    "openai": "/v1/completions",
    "vllm": "/v1/completions",
    "openai-chat": "/v1/chat/completions",
    "openai-responses": "/v1/responses",
    "openai-embeddings": "/v1/embeddings",
    "vllm-rerank": "/v1/rerank",
}
_DEFAULT_BUCKETS = "{(256, 256, 1): 0.5, (720, 1280, 1): 0.5}"
_RANDOM = ("input_len", "output_len", "random_range_ratio", "random_prefix_len")
_FILE = ("dataset_path", "no_oversample", "output_len")
# The beginnings of the flags that each data set reads.
_DATASETS = {
    "random": (*_RANDOM, "random_batch_size"),
    "random-mm": (*_RANDOM, "random_mm"),
    "random-rerank": (*_RANDOM, "random_batch_size"),
    "prefix_repetition": ("prefix_repetition",),
    "sharegpt": (*_FILE, "sharegpt"),
    "custom": (*_FILE, "custom", "skip_chat_template"),
}


def _count(help: str, *names: str, least: int = 1) -> Any:
    return Option(*names, min=least, help=help)


def _share(help: str) -> Any:
    return Option(min=0, max=1, help=help)


@dataclass(frozen=True)
class Workload:
    dataset_name: Annotated[str, Option(help=f"{', '.join(_DATASETS)}.")] = "random"
    dataset_path: Annotated[Path | None, Option(help="For sharegpt and custom.")] = None
    no_oversample: Annotated[
        bool, Option("--no-oversample", help="Use no record twice, even if too few are sent.")
    ] = False
    input_len: Annotated[
        int | None, _count("Prompt tokens, 1024 by default.", "--input-len", "--random-input-len")
    ] = None
    output_len: Annotated[
        int | None,
        _count("Tokens generated, 128 by default.", "--output-len", "--random-output-len"),
    ] = None
    random_range_ratio: Annotated[float | None, _share("How far lengths vary either way.")] = None
    random_prefix_len: Annotated[int | None, _count("Extra tokens that all share.", least=0)] = None
    random_batch_size: Annotated[int | None, _count("Texts to embed or rerank at once.")] = None
    random_mm_base_items_per_request: Annotated[
        int | None, _count("Images in a request, 1 by default.", least=0)
    ] = None
    random_mm_num_mm_items_range_ratio: Annotated[
        float | None, _share("How far their number varies either way.")
    ] = None
    random_mm_limit_mm_per_prompt: Annotated[
        str | None, Option(help='The most in a request, as {"image": 255}.')
    ] = None
    random_mm_bucket_config: Annotated[
        str | None, Option(help=f"Shares by height, width and 1. By default {_DEFAULT_BUCKETS}.")
    ] = None
    prefix_repetition_prefix_len: Annotated[
        int | None, _count("Shared tokens, 256 by default.")
    ] = None
    prefix_repetition_suffix_len: Annotated[
        int | None, _count("A prompt's own tokens, 256 by default.")
    ] = None
    prefix_repetition_num_prefixes: Annotated[
        int | None, _count("Distinct prefixes, 10 by default.")
    ] = None
    prefix_repetition_output_len: Annotated[
        int | None, _count("Tokens generated, 128 by default.")
    ] = None
    sharegpt_output_len: Annotated[int | None, _count("By default, the saved reply's.")] = None
    custom_output_len: Annotated[
        int | None, _count("256 by default. With -1, each record's output_tokens.", least=-1)
    ] = None
    skip_chat_template: Annotated[
        bool, Option("--skip-chat-template", help="Send custom prompts as they are.")
    ] = False

    def check(self, backend: str) -> None:
        if (name := self.dataset_name) not in _DATASETS:
            raise ConfigError(
                f"--dataset-name {name} is not supported, only {', '.join(_DATASETS)}; "
                "save its prompts as a custom file"
            )
        for flag in fields(self)[1:]:
            if getattr(self, flag.name) != flag.default and not flag.name.startswith(
                _DATASETS[name]
            ):
                raise ConfigError(f"{flag_name(flag.name)} does not apply to --dataset-name {name}")
        if "dataset_path" in _DATASETS[name] and not self.dataset_path:
            raise ConfigError(f"--dataset-name {name} needs --dataset-path")
        for dataset, needed in (("random-mm", "openai-chat"), ("random-rerank", "vllm-rerank")):
            if name == dataset and backend != needed:
                raise ConfigError(f"--dataset-name {dataset} needs --backend {needed}")
        if self.random_batch_size and backend not in ("openai-embeddings", "vllm-rerank"):
            raise ConfigError("--random-batch-size is for embeddings and reranking")

    def bodies(
        self, backend: str, checkpoint: "Checkpoint", count: int, seed: int | None, **fields: Any
    ) -> Iterator[dict[str, Any]]:
        """`fields` are the model and the sampling parameters."""
        from ritorno.bench.load import request_body

        model, images = fields.pop("model"), self._images(seed)
        if backend in ("openai-embeddings", "vllm-rerank"):
            size = (self.random_batch_size or 1) + (is_rerank := backend == "vllm-rerank")
            texts = [one.prompt for one in self._samples(backend, checkpoint, count * size, seed)]
            for at in range(0, len(texts) - size + 1, size):
                first, *rest = texts[at : at + size]
                asked = (
                    {"query": first, "documents": rest} if is_rerank else {"input": [first, *rest]}
                )
                yield {"model": model, **asked, "truncate_prompt_tokens": -1}
            return
        for prompt, tokens in self._samples(backend, checkpoint, count, seed):
            if backend == "openai-responses":
                limit = {"max_output_tokens": tokens}
                yield {"model": model, "input": prompt, "stream": True, **limit, **fields}
            else:
                urls = images.urls() if images else ()
                yield request_body(model, prompt, tokens, backend == "openai-chat", fields, urls)

    def _images(self, seed: int | None) -> "RandomImages | None":
        from ritorno.bench.images import RandomImages

        if self.dataset_name != "random-mm":
            return None
        count = self.random_mm_base_items_per_request
        return RandomImages(
            self.random_mm_bucket_config or _DEFAULT_BUCKETS,
            1 if count is None else count,
            self.random_mm_num_mm_items_range_ratio or 0,
            json_object(
                self.random_mm_limit_mm_per_prompt or {}, "--random-mm-limit-mm-per-prompt"
            ),
            seed,
        )

    def _samples(
        self, backend: str, checkpoint: "Checkpoint", count: int, seed: int | None
    ) -> Sequence["Sample"]:
        from ritorno.bench.datasets import Sample, custom, sharegpt, take
        from ritorno.bench.prompts import RandomPrompts
        from ritorno.text.chat.template import ChatTemplate
        from ritorno.text.tokenizer.tokenizer import Tokenizer

        tokenizer, rng, path = Tokenizer(checkpoint), random.Random(seed), self.dataset_path
        if path and self.dataset_name == "sharegpt":
            found = sharegpt(path, tokenizer, self.sharegpt_output_len or self.output_len, rng)
            return take(found, count, not self.no_oversample)
        if path:
            found = custom(path, self.custom_output_len or self.output_len or 256, rng)
            samples = take(found, count, not self.no_oversample)
            if self.skip_chat_template or ROUTES[backend] != "/v1/completions":
                return samples  # The other routes apply the template themselves.
            render = ChatTemplate(checkpoint).render
            return [
                Sample(render([{"role": "user", "content": text}], {}), tokens)
                for text, tokens in samples
            ]
        words = RandomPrompts(tokenizer, seed)
        if self.dataset_name == "prefix_repetition":
            shared = self.prefix_repetition_prefix_len or 256
            prefixes = [
                words.text(shared) for _ in range(self.prefix_repetition_num_prefixes or 10)
            ]
            own = self.prefix_repetition_suffix_len or 256
            tokens = self.prefix_repetition_output_len or 128
            return [
                Sample(prefixes[at % len(prefixes)] + words.text(own), tokens)
                for at in range(count)
            ]
        prefix, spread = words.text(self.random_prefix_len or 0), self.random_range_ratio or 0
        return [
            Sample(
                prefix + words.text(words.length(self.input_len or 1024, spread)),
                words.length(self.output_len or 128, spread),
            )
            for _ in range(count)
        ]
