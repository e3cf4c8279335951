"""Merges the norms and rotations of an attention layer's queries and keys with its cache store."""

from dataclasses import replace

from ritorno.ir.launch import Launch
from ritorno.ir.ops.rms_norm import RmsNorm
from ritorno.ir.ops.rope import Rope
from ritorno.ir.ops.rope_and_cache import HeadNorms, RopeAndCache
from ritorno.ir.ops.store_kv import StoreKv
from ritorno.ir.passes.fusion import Dataflow


def fuse_rotary(op: Launch, flow: Dataflow) -> Launch | None:
    if not isinstance(op, StoreKv):
        return None
    keys = flow.producer(op.keys, Rope)
    if not keys or keys.head_size != op.cache.shape.key_size:
        return None
    queries = next((one for one in flow.movable.values() if _turns_alike(one, keys, flow)), None)
    if not isinstance(queries, Rope):
        return None
    flow.absorb(queries, keys)
    query_norm, key_norm = _head_norm(queries, flow), _head_norm(keys, flow)
    if not query_norm or not key_norm or query_norm.epsilon != key_norm.epsilon:
        store = replace(op, keys=keys.source)
        return RopeAndCache(queries.out, queries.source, store, keys.rotation, None)
    flow.absorb(query_norm, key_norm)
    norms = HeadNorms(query_norm.weight, key_norm.weight, key_norm.epsilon)
    store = replace(op, keys=key_norm.source)
    return RopeAndCache(queries.out, query_norm.source, store, keys.rotation, norms)


def _turns_alike(other: Launch, keys: Rope, flow: Dataflow) -> bool:
    """Whether another launch turns its heads as the keys are turned, and is not needed yet."""
    if not isinstance(other, Rope) or other is keys:
        return False
    is_read = any(
        buffer.storage is other.out.storage
        for launch in flow.since(other)
        for buffer in launch.inputs()
    )
    return not is_read and (other.rotation, other.head_size) == (keys.rotation, keys.head_size)


def _head_norm(rope: Rope, flow: Dataflow) -> RmsNorm | None:
    """Return the norm before a rotation, if it takes each head alone and with the same weights."""
    norm = flow.producer(rope.source, RmsNorm)
    if not norm or norm.gate or norm.weight.columns != rope.head_size:
        return None
    return norm if norm.groups * rope.head_size == norm.out.columns else None
