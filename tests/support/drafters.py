"""Tiny trained drafters in their published layouts, each with a reference that can be trained.

A reference gives the logits of the drafts that follow `tokens`, given all of them but the last.
"""

import json

import safetensors.torch
import torch
import transformers
from transformers.models.llama import modeling_llama as llama

from tests.support.checkpoints import load_oracle

_LAYERS = {
    "hidden_size": 96,
    "intermediate_size": 77,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 1024,
    "rope_parameters": {"rope_type": "default", "rope_theta": 700.0},
}
_MASK = 7


class Reference(torch.nn.Module):
    """`part` is the share of the vocabulary that its own head has, if it has one."""

    def __init__(self, target_folder, part=None):
        super().__init__()
        torch.manual_seed(0)
        self.outside = {"target": load_oracle(target_folder).requires_grad_(False)}
        self.vocab_size = size = self.target.config.get_text_config().vocab_size
        self.kept = None
        if part:
            self.kept = torch.randperm(size)[: int(part * size)].sort().values
            self.lm_head = torch.nn.Linear(96, len(self.kept), bias=False)
            self.register_buffer("d2t", self.kept - torch.arange(len(self.kept)))
            self.register_buffer("t2d", torch.isin(torch.arange(size), self.kept))

    @property
    def target(self):
        return self.outside["target"]

    def trace(self, tokens, **more):
        return self.target(torch.tensor([tokens]), output_hidden_states=True, **more)

    def embeddings(self, tokens):
        return self.target.get_input_embeddings().weight[tokens][None]

    def scores(self, hidden):
        return (self.target.lm_head if self.kept is None else self.lm_head)(hidden)

    def spread(self, scores):
        if self.kept is None:
            return scores
        return torch.full((len(scores), self.vocab_size), -1e9).index_copy(1, self.kept, scores)

    def randomized(self):
        with torch.no_grad():
            for name, weight in self.named_parameters():
                weight.uniform_(0.5, 1.5) if "norm" in name else weight.normal_(0, 0.15)
        return self.eval()

    def save(self, folder):
        tensors = {self.saved_name(name): one.clone() for name, one in self.state_dict().items()}
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(self.settings | {"dtype": "float32"}))
        return folder


class Eagle3(Reference):
    """transformers has none, so this is made of its Llama's parts. With `speculators` it is in that
    library's layout, with every option on."""

    method = "eagle3"

    def __init__(self, target_folder, speculators=False, part=None):
        super().__init__(target_folder, part)
        layers = _LAYERS | {"model_type": "llama", "num_hidden_layers": 1}
        layers["vocab_size"], self.speculators = self.vocab_size, speculators
        config = transformers.LlamaConfig(**layers, attn_implementation="eager")
        self.rotary, self.layer = (
            llama.LlamaRotaryEmbedding(config),
            llama.LlamaDecoderLayer(config, 0),
        )
        for name, width in (("q_proj", 64), ("k_proj", 32), ("v_proj", 32)):
            setattr(self.layer.self_attn, name, torch.nn.Linear(192, width, bias=False))
        self.layer.hidden_norm, self.norm = (llama.LlamaRMSNorm(96, 1e-5) for _ in range(2))
        self.fc, self.inputs = torch.nn.Linear(288, 96, bias=False), [1, 1, 1]
        self.settings = {"draft_vocab_size": part and len(self.kept)}
        if speculators:
            self.input_norm = llama.LlamaRMSNorm(288, 1e-5)
            self.fc_norm = torch.nn.ModuleList(llama.LlamaRMSNorm(96, 1e-5) for _ in range(3))
            self.inputs = [1, 3, 2]
            self.settings |= dict.fromkeys(("norm_before_fc", "fc_norm", "norm_output"), True) | {
                "speculators_model_type": "eagle3",
                "transformer_layer_config": layers,
                "eagle_aux_hidden_state_layer_ids": self.inputs,
            }
        else:
            count = self.target.config.get_text_config().num_hidden_layers
            self.inputs = [2, count // 2, count - 3]
            self.settings |= layers | {"architectures": ["LlamaForCausalLMEagle3"]}

    def saved_name(self, name):
        return name.replace("layer.", "layers.0." if self.speculators else "midlayer.", 1)

    def forward(self, trace, tokens, drafts):
        states = torch.cat([trace.hidden_states[at][:, : len(tokens) - 1] for at in self.inputs], 2)
        if self.speculators:
            parts = zip(self.fc_norm, self.input_norm(states).chunk(3, 2), strict=True)
            states = torch.cat([norm(part) for norm, part in parts], 2)
        states, layer, outputs = self.fc(states), self.layer, []
        for ahead in range(len(drafts) + 1):
            normed, count = layer.hidden_norm(states), states.shape[1]
            embedded = layer.input_layernorm(self.embeddings([*tokens[1:], *drafts[:ahead]]))
            attended, _ = layer.self_attn(
                torch.cat([embedded, normed], 2),
                self.rotary(states, torch.arange(count)[None]),
                torch.full((1, 1, count, count), -torch.inf).triu(1),
            )
            hidden = ((normed if self.speculators else states) + attended)[:, -1:]
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
            outputs.append(self.norm(hidden))
            states = torch.cat([states, outputs[-1] if self.speculators else hidden], 1)
        return self.spread(self.scores(torch.cat(outputs, 1)[0]))


class DFlash(Reference):
    """transformers' model of Muse Glimmer's assistant, which is a DFlash."""

    method, predicts_next = "dflash", False

    def __init__(self, target_folder, layout="z-lab", part=None):
        super().__init__(target_folder, part)
        self.layout, slides = layout, layout == "muse"
        kinds = ["sliding_attention" if slides else "full_attention", "full_attention"]
        layers = _LAYERS | {"num_hidden_layers": 2, "layer_types": kinds, "sliding_window": 11}
        own = {"mask_token_id": _MASK, "target_layer_ids": [0, 1]}
        config = transformers.MuseGlimmerAssistantConfig(**layers, **own, block_size=4)
        self.model = transformers.AutoModel.from_config(config, attn_implementation="eager")
        layers |= {"model_type": "qwen3", "vocab_size": self.vocab_size}
        self.settings = {"block_size": 4, "draft_vocab_size": part and len(self.kept)} | {
            "muse": config.to_dict(),
            "z-lab": layers | {"architectures": ["DFlashDraftModel"], "dflash_config": own},
            "deepseek": layers | own | {"architectures": ["Qwen3DSparkModel"]},
            "speculators": {
                "speculators_model_type": self.method,
                "transformer_layer_config": layers,
                "aux_hidden_state_layer_ids": [1, 2],
                "mask_token_id": _MASK,
            },
        }[layout]

    def saved_name(self, name):
        name = name.removeprefix("model.")
        if self.layout == "muse":
            return name
        return name.removeprefix("encoder.").replace("output_norm_enc", "hidden_norm")

    def block_scores(self, trace, tokens, count):
        context = torch.cat([trace.hidden_states[at][:, : len(tokens) - 1] for at in (1, 2)], 2)
        block = [tokens[-1], *[_MASK] * (count - self.predicts_next)]
        positions = torch.arange(len(tokens) - 1 + len(block))
        is_near = positions[-len(block) :, None] - positions <= 11
        masks = {"full_attention": None, "sliding_attention": is_near.log()[None, None]}
        hidden = self.model(self.embeddings(block), context, masks, use_cache=False)
        return self.scores(hidden.last_hidden_state[0, -count:])

    def forward(self, trace, tokens, drafts):
        return self.spread(self.block_scores(trace, tokens, len(drafts) + 1))


class DSpark(DFlash):
    method = "dspark"

    def __init__(self, target_folder, layout="deepseek", part=None):
        super().__init__(target_folder, layout, part)
        self.predicts_next = layout == "deepseek"
        rows = self.vocab_size if self.kept is None else len(self.kept)
        first, second = torch.nn.Embedding(self.vocab_size, 40), torch.nn.Linear(40, rows, False)
        self.markov_head = torch.nn.ModuleDict({"markov_w1": first, "markov_w2": second})
        self.confidence_head = torch.nn.ModuleDict({"proj": torch.nn.Linear(96, 1)})
        self.settings["markov_rank"] = 40

    def randomized(self):
        super().randomized().markov_head.markov_w1.weight.data *= 10  # So that it decides drafts.
        return self

    def forward(self, trace, tokens, drafts):
        previous = self.markov_head.markov_w1(torch.tensor([tokens[-1], *drafts]))
        scores = self.block_scores(trace, tokens, len(drafts) + 1)
        return self.spread(scores + self.markov_head.markov_w2(previous))


class Assistant(Reference):
    method = "mtp"

    def __init__(self, target_folder, centroids=False):
        super().__init__(target_folder)
        text = self.target.config.get_text_config().to_dict()
        text |= {"hidden_size": 40, "num_hidden_layers": 2, "num_kv_shared_layers": 2}
        text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
        text |= {"enable_moe_block": False, "use_double_wide_mlp": False}
        text["layer_types"] = text["layer_types"][:2]
        text["per_layer_config"] = {"1": next(iter(text["per_layer_config"].values()))}
        config = transformers.Gemma4AssistantConfig(
            text_config=text,
            backbone_hidden_size=96,
            use_ordered_embeddings=centroids,
            num_centroids=12,
            centroid_intermediate_top_k=5,
        )
        self.model = transformers.Gemma4AssistantForCausalLM(config)
        if centroids:
            self.model.masked_embedding.token_ordering.copy_(torch.randperm(self.vocab_size))

    def save(self, folder):
        self.model.save_pretrained(folder)
        return folder

    def trace(self, tokens):
        return super().trace(tokens, return_shared_kv_states=True, use_cache=False)

    def forward(self, trace, tokens, drafts):
        last, logits = len(tokens) - 1, []
        starts = {"full_attention": 0, "sliding_attention": max(last - 18, 0)}
        shared = {
            kind: tuple(one[:, :, starts[kind] : last] for one in both)
            for kind, both in trace.shared_kv_states.items()
        }
        state = trace.hidden_states[-1][:, last - 1 : last]
        for token in (tokens[-1], *drafts):
            embedded = self.target.get_input_embeddings()(torch.tensor([[token]]))
            output = self.model(
                inputs_embeds=torch.cat([embedded, state], 2),
                position_ids=torch.tensor([[last]]),
                shared_kv_states=shared,
            )
            state = output.last_hidden_state
            logits.append(output.logits[0])
        return torch.cat(logits)
