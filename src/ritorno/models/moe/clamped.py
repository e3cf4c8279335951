"""What the families share that limit the SwiGLUs of some of their layers."""

from typing import Annotated

from msgspec import Meta

from ritorno.ir.launch import Activation
from ritorno.ir.ops.clamped_glu import Clamping
from ritorno.layers.configs import Silu
from ritorno.models.moe.deepseek_v3 import DeepseekMoeConfig

Limits = tuple[Annotated[float, Meta(ge=0)] | None, ...]

GGUF_LIMITS = {"swiglu_limits": "swiglu_clamp_exp", "swiglu_limits_shared": "swiglu_clamp_shexp"}


class ClampedConfig(DeepseekMoeConfig):
    hidden_act: Silu = "silu"
    swiglu_limits: Limits = ()
    swiglu_limits_shared: Limits = ()

    def glu_of(self, layer: int, is_routed: bool) -> Activation | Clamping:
        key, layers = "swiglu_limits" + "_shared" * (not is_routed), self.num_hidden_layers
        limits = getattr(self, key)
        self.require(not 0 < len(limits) < layers, key, f"there are {layers} layers")
        limit = limits[layer] if layer < len(limits) else 0
        return Clamping.after_silu(limit) if limit else self.activation
