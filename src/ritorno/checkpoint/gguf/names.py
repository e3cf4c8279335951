"""Finds a language model's tensors in a GGUF file, and undoes what the converter did to them."""

import functools
import re
from dataclasses import replace

import numpy as np

from ritorno.checkpoint.gguf.architecture import Architecture, Rules
from ritorno.checkpoint.gguf.file import GgufFile, Stored
from ritorno.checkpoint.gguf.source import View
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.ir.host_arrays import HostArray

_MODEL_RULES: Rules = {
    r"embed_tokens|embeddings|wte": "token_embd",
    r"wpe": "position_embd",
    r"lm_head": "output",
    r"norm|norm_f|ln_f|embedding_norm": "output_norm token_embd_norm",
}
_LAYER_RULES: Rules = {
    r"input_layernorm|operator_norm|norm|ln_1": "attn_norm",
    r"post_attention_layernorm|post_operator_norm": "post_attention_norm ffn_norm",
    r"pre_feedforward_layernorm|ffn_norm|ln_2": "ffn_norm",
    r"post_ffn_norm": "post_ffw_norm",
    r"(pre|post)_feedforward_layernorm(_\d)?": r"\1_ffw_norm\2",
    # Attention
    r"\w+\.([qkv]|qkv|q_[ab]|[kv]_b|kv_b)_proj": r"attn_\1",
    r"\w+\.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    r"\w+\.([qk]|q_a|kv_a)_(?:layer)?norm": r"attn_\1_norm",
    r"\w+\.o_proj|attn\.c_proj": "attn_output",
    r"attn\.c_attn|linear_attn\.in_proj_qkv": "attn_qkv",
    r"self_attn\.gate_proj|linear_attn\.in_proj_z": "attn_gate",
    r"self_attn\.sinks": "attn_sinks",
    # MLPs and experts
    r"\w+\.(gate|up|down)_proj": r"ffn_\1",
    r"mlp\.gate_up_proj|mlp\.c_fc": "ffn_up",
    r"mlp\.c_proj": "ffn_down",
    r"\w+\.shared_experts?\.(gate|up|down)_proj": r"ffn_\1_shexp",
    r"shared_mlp\.output_linear": "ffn_down_shexp ffn_down",
    r"\w+\.gate|mlp\.router|router\.proj": "ffn_gate_inp",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
    r".*(e_score_correction|expert)_bias": "exp_probs_b.bias",
    # Recurrent layers
    r"\w+\.(in|out)_proj|(?:mixer|mamba|linear_attn)\.(conv1d|norm)": r"ssm_\1\2",
    r"\w+\.dt_bias": "ssm_dt.bias",
    r"\w+\.A_log": "ssm_a",
    r"\w+\.D": "ssm_d",
    r"linear_attn\.in_proj_a": "ssm_alpha",
    r"linear_attn\.in_proj_b": "ssm_beta",
    # MTP heads
    r"shared_head\.head": "nextn.shared_head_head",
    r"(eh_proj|enorm|hnorm)": r"nextn.\1",
    r"shared_head\.norm|final_layernorm": "nextn.shared_head_norm layer_output_norm",
}
# An MTP head is one more layer, whose parts have these names in it.
_MTP_PARTS = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
    "layers.1.norm": "post_attention_layernorm",
}
# For a tensor that newer files merge with another: the merged one, and whether it comes first.
_MERGED = {
    "attn_qkv": ("attn_qkv_gate", True),
    "attn_gate": ("attn_qkv_gate", False),
    "ssm_beta": ("ssm_beta_alpha", True),
    "ssm_alpha": ("ssm_beta_alpha", False),
    "hc_attn_down": ("hc_attn_down_inject", True),
    "hc_attn_inject": ("hc_attn_down_inject", False),
    "hc_ffn_down": ("hc_ffn_down_inject", True),
    "hc_ffn_inject": ("hc_ffn_down_inject", False),
}

_NAME = re.compile(
    r"(?:(?P<mtp>(?:model\.)?mtp\.)|(?:model\.(?:text|language)_model|model|backbone|transformer)\.)?"
    r"(?:(?:layers|h|encoder\.layer)\.(?P<layer>\d+)\.)?(?P<stem>.+?)(?P<suffix>\.weight|\.bias)?"
)
_EXPERT = re.compile(r"(?:\w+\.)?experts\.(\d+)\.(gate|up|down)_proj")


def translated(rules: Rules, stem: str) -> list[str]:
    matches = ((re.fullmatch(pattern, stem), names) for pattern, names in rules.items())
    return next((match.expand(names).split() for match, names in matches if match), [])


def _swapped(outer: int, first: int, second: int, inner: int = 1) -> HostArray:
    """Return where each row went when the converter swapped the middle axes of this shape."""
    places = np.arange(outer * first * second * inner).reshape(outer, second, first, inner)
    return places.swapaxes(1, 2).ravel()


class TextNames:
    def __init__(self, file: GgufFile, architecture: Architecture, config: ModelConfig) -> None:
        self._file, self._architecture, self._config = file, architecture, config.text()
        self._model_rules = {**architecture.names, **_MODEL_RULES}
        layer_rules = {**architecture.names, **_LAYER_RULES}
        self._layer_stems = functools.cache(functools.partial(translated, layer_rules))

    def factors(self) -> dict[str, Stored]:
        """Gemma 4's router applies the two scales that it has, and so their matrices do not."""
        tensors, own = self._file.tensors, ("ffn_gate_inp.scale", "ffn_down_exps.scale")
        return {
            name.removesuffix("scale") + "weight": tensor
            for name, tensor in tensors.items()
            if name.endswith(".scale")
            and not (self._config.flag("enable_moe_block") and name.endswith(own))
        }

    def find(self, name: str) -> View | None:
        match = _NAME.fullmatch(name)
        assert match
        layer, stem, suffix = match["layer"], match["stem"], match["suffix"] or ""
        if match["mtp"]:
            stem = _MTP_PARTS.get(f"layers.{layer}.{stem}" if layer else stem, stem)
            layer = str(self._config.size("num_hidden_layers"))
        if layer is None:
            view = self._first(translated(self._model_rules, stem), suffix)
        else:
            view = self._in_layer(f"blk.{layer}.", stem, suffix)
        if view and re.search(self._architecture.centered_norms, name):
            return replace(view, undo=lambda weight: weight - 1)
        return view

    def _first(self, stems: list[str], suffix: str, prefix: str = "") -> View | None:
        names = (
            prefix + stem + end
            for stem in stems
            for end in ([suffix] if suffix else ["", ".weight"])
        )
        return next((view for name in names if (view := self._all(name))), None)

    def _all(self, *names: str) -> View | None:
        tensors = self._file.tensors
        is_there = all(name in tensors for name in names)
        return View([tensors[name] for name in names]) if is_there else None

    def _in_layer(self, prefix: str, stem: str, suffix: str) -> View | None:
        if expert := _EXPERT.fullmatch(stem):
            return self._expert(prefix, int(expert[1]), expert[2], suffix)
        if stem.startswith("mlp.experts.") and self._config.has("quantization_config"):
            return self._stacked_experts(prefix, stem.removeprefix("mlp.experts."))
        if stem.endswith("_proj") and not suffix:  # Other stacks are read expert by expert.
            return None
        if stem == "shared_mlp.input_linear":
            ends = "_shexp.weight", ".weight"
            views = (self._all(f"{prefix}ffn_gate{end}", f"{prefix}ffn_up{end}") for end in ends)
            return next(filter(None, views), None)
        if stem == "self_attn.indexer.index_qk_proj":
            return self._all(*(f"{prefix}indexer.{part}_proj.weight" for part in "qk"))
        if stem == "ple.ple_embedding.ngram_embedding":
            return self._all("per_layer_token_embd.weight")
        if not (stems := self._layer_stems(stem)):
            return None
        view = self._first(stems, suffix, prefix) or self._part(prefix, stems[0], suffix)
        if view and stem.startswith("linear_attn."):
            view = self._by_key_head(view, stems[0])
        if view and stems[0] == "ssm_a":
            order = slice(None) if view.rows is None else view.rows
            return replace(view, undo=lambda rates: np.log(abs(rates.ravel()[order])))
        if view and stems[0] in ("attn_q", "attn_k") and self._architecture.pairs_neighbours:
            heads = self._config.size("num_attention_heads")
            heads = heads if stems[0] == "attn_q" else self._config.size("num_key_value_heads")
            return replace(view, rows=_swapped(heads, 2, view.row_count // heads // 2))
        return view

    def _expert(self, prefix: str, number: int, part: str, suffix: str) -> View | None:
        own = self._all(f"{prefix}ffn_{part}_exps{suffix}")
        both = self._all(f"{prefix}ffn_gate_up_exps{suffix}") if part != "down" else None
        if not (view := own or both) or len(shape := view.parts[0].shape) != 3:
            return None
        rows = range(number * shape[1], (number + 1) * shape[1])
        half = shape[1] // 2
        return replace(view, rows=rows if own else rows[:half] if part == "gate" else rows[half:])

    def _stacked_experts(self, prefix: str, part: str) -> View | None:
        """gpt-oss asks for all at once, with the gate's outputs and up's taking turns."""
        suffix = "_exps.bias" if part.endswith("_bias") else "_exps.weight"
        if part.startswith("down_proj"):
            return self._all(f"{prefix}ffn_down{suffix}")
        if not (view := self._all(f"{prefix}ffn_gate{suffix}", f"{prefix}ffn_up{suffix}")):
            return None
        if part.endswith("_bias"):
            return replace(view, undo=lambda *halves: np.stack(halves, axis=-1))
        return replace(view, rows=_swapped(1, view.row_count // 2, 2))

    def _part(self, prefix: str, stem: str, suffix: str) -> View | None:
        """Find a tensor inside a merged one."""
        if stem not in _MERGED:
            return None
        size, (merged, is_first) = self._config.size, _MERGED[stem]
        if merged == "ssm_beta_alpha" and (view := self._all(f"{prefix}ssm_ba{suffix}")):
            served = size("linear_num_value_heads") // size("linear_num_key_heads")
            is_beta = np.arange(view.row_count) // served % 2 == 0
            return replace(view, rows=np.flatnonzero(is_beta == is_first))
        if not (view := self._all(prefix + merged + suffix)):
            return None
        if merged.startswith("hc_"):
            later = size("hc_count")
        else:
            later = size("linear_num_value_heads")
            later *= size("linear_value_head_dim") if merged == "attn_qkv_gate" else 1
        rows = range(view.row_count)
        return replace(view, rows=rows[:-later] if is_first else rows[-later:])

    def _by_key_head(self, view: View, stem: str) -> View:
        """The converter deals the value heads out to the key heads in turn."""
        size = self._config.size
        keys, values = size("linear_num_key_heads"), size("linear_num_value_heads")
        if not self._architecture.deals_value_heads or keys == values or stem == "ssm_norm":
            return view
        is_wide = stem in ("attn_qkv", "attn_gate", "ssm_conv1d", "ssm_out")
        width = size("linear_value_head_dim") if is_wide else 1
        if values * width > (view.parts[0].columns if stem == "ssm_out" else view.row_count):
            return view  # The check of its shape refuses it.
        places = _swapped(1, keys, values // keys, width)
        if stem == "ssm_out":
            return replace(view, inputs=np.argsort(places))
        rows = np.array(range(view.row_count) if view.rows is None else view.rows)
        rows[-len(places) :] = rows[-len(places) :][places]
        return replace(view, rows=rows)
