"""Random MTP heads under their published names, since transformers saves none."""

import safetensors.torch
import torch

_HIDDEN = 96


def add_mtp_head(file, model_type, layers):
    tensors = safetensors.torch.load_file(file)
    like, norms, projection = _layout(model_type, layers)
    shapes = {
        own + name.partition(f"layers.{layer}.")[2]: tensor.shape
        for layer, own in like.items()
        for name, tensor in tensors.items()
        if f"layers.{layer}." in name and "vis" not in name
    }
    shapes |= {f"{name}.weight": (_HIDDEN,) for name in norms}
    shapes[f"{projection}.weight"] = _HIDDEN, 2 * _HIDDEN
    if model_type == "deepseek_v4":
        shapes |= {f"mtp.0.{part}_proj.weight": (_HIDDEN, _HIDDEN) for part in "eh"}
        shapes |= {
            f"mtp.0.{n[n.index('hc_') :]}": t.shape for n, t in tensors.items() if "hc_head" in n
        }
    if model_type.startswith("qwen4"):
        del shapes["mtp.fc.weight"], shapes["mtp.norm.weight"]
        shapes |= {f"mtp.fc_{part}.weight": (_HIDDEN, _HIDDEN) for part in ("embedding", "hidden")}
        shapes |= {
            f"mtp.{n[n.index('hyper') :]}": t.shape for n, t in tensors.items() if "n_mixer" in n
        }
        shapes["mtp.pre_fc_norm_hidden.weight"] = shapes[
            "mtp.hyper_connection_mixer.hc_norm.weight"
        ]
    if model_type == "minimax_m3_vl":  # Its layer has the first's index and the second's experts.
        shapes = {name: one for name, one in shapes.items() if ".mlp." not in name}
    if model_type == "step3p7":
        shapes[f"model.layers.{layers}.shared_head.head.weight"] = tensors["lm_head.weight"].shape
    if model_type == "mimo_v2_flash":
        shapes = {name.replace("post_attention", "pre_mlp"): one for name, one in shapes.items()}
    offset = -0.5 if model_type.startswith("qwen") else 0.5  # Its norms multiply by 1 + w.
    for name, shape in shapes.items():
        tensors[name] = torch.rand(shape) + offset if "norm" in name else torch.randn(shape) * 0.15
    safetensors.torch.save_file(tensors, file, {"format": "pt"})


def _layout(model_type, layers):
    """The head's layers by the model's layers that they are like, its norms and its projection."""
    if model_type == "ernie4_5_moe":
        norms = "model.mtp_emb_norm.0", "model.mtp_hidden_norm.0"
        return {0: "model.mtp_block.0."}, norms, "model.mtp_linear_proj.0"
    if model_type.startswith(("qwen", "mellum")):
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
        return {1: "mtp.layers.0."}, norms, "mtp.fc"
    if model_type == "nemotron_h":
        norms = "mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.1.final_layernorm"
        return {2: "mtp.layers.0.", 1: "mtp.layers.1."}, norms, "mtp.layers.0.eh_proj"
    if model_type == "minimax_m3_vl":
        own = "language_model.model.mtp.layers.0."
        norms = [own + name for name in ("enorm", "hnorm", "final_layernorm")]
        return dict.fromkeys((0, 1), own + "transformer_layer."), norms, own + "eh_proj"
    if model_type == "deepseek_v4":
        return {1: "mtp.0."}, ("mtp.0.enorm", "mtp.0.hnorm", "mtp.0.norm"), "mtp.0.e_proj"
    own = "model.mtp.layers.0." if model_type == "mimo_v2_flash" else f"model.layers.{layers}."
    like = {"mimo_v2_flash": 0, "bailing_hybrid": 1, "hy_v3": 1}
    step = {"step3p7": 0}  # Its dense layer.
    last = "final_layernorm" if model_type in like else "shared_head.norm"
    norms = [own + name for name in ("enorm", "hnorm", last)]
    return {(like | step).get(model_type, layers - 1): own}, norms, own + "eh_proj"
