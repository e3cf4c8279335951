"""Finds an audio encoder's tensors, which the converter puts in the vision file."""

import re
from dataclasses import replace

import numpy as np

from ritorno.checkpoint.gguf.architecture import Rules
from ritorno.checkpoint.gguf.file import GgufFile
from ritorno.checkpoint.gguf.names import translated
from ritorno.checkpoint.gguf.source import View

_BLOCK_RULES: Rules = {
    r"self_attn\.([qkv])_proj": r"attn_\1",
    r"self_attn\.(out_proj|post)": "attn_out",
    r"self_attn\.relative_k_proj": "attn_k_rel",
    r"self_attn\.per_dim_scale": "per_dim_scale",
    "self_attn_layer_norm": "ln1",
    "final_layer_norm|norm_out": "ln2",
    "norm_(pre|post)_attn": r"attn_\1_norm",
    "fc1": "ffn_up",
    "fc2": "ffn_down",
    **{
        rf"feed_forward{number}\.{ours}": f"ffn_{theirs}{end}"
        for number, end in ((1, ""), (2, "_1"))
        for ours, theirs in {
            "pre_layer_norm": "norm",
            "post_layer_norm": "post_norm",
            "ffw_layer_1": "up",
            "ffw_layer_2": "down",
        }.items()
    },
    r"lconv1d\.pre_layer_norm": "conv_norm",
    r"lconv1d\.conv_norm": "norm_conv",
    r"lconv1d\.linear_start": "conv_pw1",
    r"lconv1d\.linear_end": "conv_pw2",
    r"lconv1d\.depthwise_conv1d": "conv_dw",
}
_OTHER_RULES: Rules = {
    r".*\.conv2d(\d)": r"a.conv2d.\1",
    r".*\.conv_out": "a.conv_out",
    r".*\.ln_post": "a.post_ln",
    r".*\.layer(\d)\.conv": r"a.conv1d.\1",
    r".*\.layer(\d)\.norm": r"a.conv1d.\1.norm",
    r".*\.input_proj_linear": "a.input_projection",
    r".*\.output_proj": "a.pre_encode.out",
    r".*\.embedding_projection": "mm.a.input_projection",
}
_IN_BLOCK = re.compile(r".*\.layers\.(\d+)\.(.+)")


def find_audio(file: GgufFile, stem: str, suffix: str) -> View | None:
    if block := _IN_BLOCK.fullmatch(stem):
        stems = [f"a.blk.{block[1]}.{own}" for own in translated(_BLOCK_RULES, block[2])]
    else:
        stems = translated(_OTHER_RULES, stem)
    if not (stored := stems and file.tensors.get(stems[0] + (suffix or ".weight"))):
        return None
    view = View([stored])
    if stem.endswith("per_dim_scale"):  # The converter has taken its softplus.
        return replace(view, undo=lambda scales: np.log(np.expm1(scales)))
    return view
