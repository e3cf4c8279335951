"""Joins a vision file's settings to its language model's, and finds its tensors."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

import numpy as np

from ritorno.checkpoint.gguf.architecture import Catalog, Projector, Rules
from ritorno.checkpoint.gguf.audio import find_audio
from ritorno.checkpoint.gguf.file import GgufFile
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.gguf.names import translated
from ritorno.checkpoint.gguf.source import View
from ritorno.checkpoint.model_config import ModelConfig

_BLOCK_RULES: Rules = {
    r"(?:layer_)?norm(\d)": r"ln\1",
    r"input_layernorm": "ln1",
    r"pre_feedforward_layernorm": "ln2",
    r"post_attention_layernorm": "attn_post_norm",
    r"post_feedforward_layernorm": "ffn_post_norm",
    r"\w+\.([qkv])_proj|attn\.(qkv)": r"attn_\1\2",
    r"self_attn\.([qk]_norm)": r"attn_\1",
    r"\w+\.(o|out)_proj|attn\.proj": "attn_out",
    r"\w+\.(gate|up|down)_proj": r"ffn_\1",
    r"mlp\.(linear_)?fc1": "ffn_up",
    r"mlp\.(linear_)?fc2": "ffn_down",
}
_OTHER_RULES: Rules = {
    r".*(patch_embedding|patch_embed\.proj|input_proj|patch_dense)": "v.patch_embd",
    r".*(position_embedding(_table)?|pos_embed(ding)?)": "v.position_embd",
    r".*patch_ln(\d)": r"v.patch_norm.\1",
    r".*pos_norm": "v.patch_norm.3",
    r".*(std_bias|std_scale)": r"v.\1",
    r".*(ln_pre|layernorm_pre|pre_layrnorm)": "v.pre_ln",
    r".*(ln_post|layernorm_post|final_layernorm)": "v.post_ln",
    r".*(multi_modal_projector|mlp_AR)\.linear_(\d)": r"mm.\2",
    r"(mlp_AR|mm_projector)\.pre_norm|.*multi_modal_projector\.(layer_)?norm": "mm.input_norm",
    r".*(post_layernorm|merger\.ln_q|merger\.norm)": "v.post_ln",
    r".*merger\.(mlp\.0|linear_fc1)": "mm.0",
    r".*merger\.(mlp\.2|linear_fc2)": "mm.2",
    r".*modality_projection\.proj": "mm.model.fc",
    r".*(input_projection_weight|embedding_projection)": "mm.input_projection",
    r".*soft_emb_norm": "mm.soft_emb_norm",
}
_NAME = re.compile(
    r"(?P<stem>.+?)(?:\.linear)?(?:\.gamma|(?P<suffix>\.(?:weight|bias|\w+put_m(?:in|ax))))?"
)
_IN_BLOCK = re.compile(r".*\.(?:layers|blocks|resblocks)\.(\d+)\.(.+)")
_DEEPSTACK = re.compile(r".*deepstack_merger_list\.(\d+)\.(?:linear_)?(\w+)")
_ENCODER_NAMES = re.compile(
    r"(model\.)?(vis(ual|ion_)|vit_|multi_modal_|embed_(vision|audio)|audio_|connector|merger|mm_|"
    r"mlp[1_]|patch_)"
)


class VisionFile(VisionHeader):
    def __init__(self, file: GgufFile, architecture: str, catalog: Catalog) -> None:
        """`architecture` is that of the language model beside it."""
        super().__init__(file)
        load = catalog.get(f"{architecture}+{self.projector_type}")
        self._projector = cast(Projector, load()) if load else None

    def suits(self, text: Settings, tokens: Mapping[str, int]) -> bool:
        if not (projector := self._projector):
            return False
        is_as_wide = self.keys.values.get("projection_dim") == text.get("hidden_size")
        has_token = not projector.needed_token or projector.needed_token in tokens
        return is_as_wide and has_token and self.file.has(projector.needed_tensor)

    def wrap(self, text: Settings, tokens: Mapping[str, int]) -> Settings:
        """Return the settings of the whole model."""
        projector = self._projector
        assert projector
        return {
            "text_config": text,
            **projector.settings(self, text),
            **{key: tokens[name] for key, name in projector.tokens.items() if name in tokens},
            "model_type": projector.model_type,
            "tie_word_embeddings": text["tie_word_embeddings"],
        }

    def image_settings(self) -> ModelConfig:
        assert self._projector
        settings = {key: self.keys.values.get(key) for key in ("image_mean", "image_std")}
        if self.keys.has("preproc_image_size"):
            settings["size"] = {"longest_edge": self.keys.size("preproc_image_size")}
        for end, usual in zip(("min", "max"), self._projector.pixels, strict=False):
            settings[f"{end}_pixels"] = self.keys.size(f"image_{end}_pixels", usual)
        return ModelConfig(settings | self._projector.image_settings(self), self.file.name)

    @staticmethod
    def owns(name: str) -> bool:
        return bool(_ENCODER_NAMES.match(name))

    def find(self, name: str) -> View | None:
        match = _NAME.fullmatch(name.replace("in_proj_", "in_proj."))
        assert match and self._projector
        stem, suffix = match["stem"], match["suffix"] or ""
        if "audio" in stem:
            return find_audio(self.file, stem, suffix)
        if block := _IN_BLOCK.fullmatch(stem):
            return self._in_block(f"v.blk.{block[1]}.", block[2], suffix)
        if side := _DEEPSTACK.fullmatch(stem):
            return self._all(f"v.deepstack.{self.deepstack()[int(side[1])]}.{side[2]}{suffix}")
        for own in translated(self._projector.names, stem) or translated(_OTHER_RULES, stem):
            if view := self._all(own + suffix) or self._all(own + (suffix or ".weight")):
                return self._undone(view)
        return None

    def _all(self, *names: str) -> View | None:
        tensors = self.file.tensors
        return View([tensors[name] for name in names]) if tensors.keys() >= {*names} else None

    def _in_block(self, prefix: str, stem: str, suffix: str) -> View | None:
        assert self._projector
        for own in translated(self._projector.names, stem) or translated(_BLOCK_RULES, stem):
            if own in ("ffn_up", "ffn_down") and self.widening() == "ffn_down":
                own = "ffn_down" if own == "ffn_up" else "ffn_up"
            view = self._all(prefix + own + (suffix or ".weight"))
            if own == "attn_qkv":
                view = view or self._all(*(f"{prefix}attn_{part}{suffix}" for part in "qkv"))
            if view:
                return self._in_order(view) if re.fullmatch("attn_(q|k|qkv)", own) else view
        return None

    def _in_order(self, view: View) -> View:
        """The values of a joined matrix come last, and stay as they are."""
        assert self._projector
        width, heads = self.keys.size("embedding_length"), self.keys.size("attention.head_count")
        order, rows = self._projector.head_order, np.arange(view.row_count)
        if not order or width % (4 * heads) or len(rows) not in (width, 3 * width):
            return view  # The checks of the config and of its shape refuse what is wrong.
        turned = rows[: 2 * width].reshape(-1, width // heads)
        turned[:] = turned[:, order(width // heads)]
        return replace(view, rows=rows)

    def _undone(self, view: View) -> View:
        name = view.parts[0].name
        if name == "mm.soft_emb_norm.weight":
            return replace(view, undo=lambda weight: weight - 1)
        # In some files the second is not another frame's, but a product for video.
        frames = self._all(name, f"{name}.1")
        if frames and frames.parts[0].shape == frames.parts[1].shape:
            return replace(frames, undo=lambda *each: np.stack(each, axis=2))
        if self.projector_type == "gemma4uv" and name == "v.position_embd.weight":
            return replace(view, undo=lambda table: table.swapaxes(0, 1))
        is_of_pixels = name.startswith(("v.patch_embd.weight", "v.patch_norm.1"))
        if self._projector and self._projector.is_colour_last and is_of_pixels:
            rows = view.parts[0].shape[0] if "embd" in name else 1
            return replace(view, undo=lambda values: values.reshape(rows, 3, -1).swapaxes(1, 2))
        return view
