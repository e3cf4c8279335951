"""The norms, the rotations and the store of an attention layer, which a pass has fused."""

from dataclasses import dataclass

from ritorno.ir.buffers import Buffer
from ritorno.ir.launch import Launch
from ritorno.ir.ops.rms_norm import normalized
from ritorno.ir.ops.rope import Rotation, rotated
from ritorno.ir.ops.store_kv import StoreKv
from ritorno.ir.reference import Frame, Tensor


@dataclass(frozen=True)
class HeadNorms:
    """An RMS norm over each query head and each key head."""

    query: Buffer
    key: Buffer
    epsilon: float


@dataclass(eq=False)
class RopeAndCache(Launch):
    """Normalises and rotates queries and keys, stores keys and values, and outputs the queries."""

    writes_state = True

    queries: Buffer
    store: StoreKv
    rotation: Rotation
    norms: HeadNorms | None

    def reference(self, frame: Frame) -> Tensor:
        size, norms = self.store.cache.shape.key_size, self.norms

        def turned(source: Buffer, norm: Buffer | None) -> Tensor:
            heads = frame.floats(source).unflatten(1, (-1, size))
            if norms and norm:
                heads = normalized(heads, frame(norm), norms.epsilon)
            return rotated(frame, heads, self.rotation)

        self.store.store(frame, turned(self.store.keys, norms.key if norms else None))
        return turned(self.queries, norms.query if norms else None).flatten(1)
