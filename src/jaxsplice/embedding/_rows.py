"""Reading rows, and what the backward pass does with their cotangents.

The rules wrap the routing between shards, so JAX never differentiates a collective.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

import jaxsplice as js
from jaxsplice.embedding._shards import Shards
from jaxsplice.embedding._types import FloatsLike, HostOrDeviceArray

Anchors = list[float | HostOrDeviceArray]
"""Values being differentiated. Passing them in is what makes JAX run a read's backward pass."""


def read(
    caller: str,
    shards: Shards,
    ids: HostOrDeviceArray,
    anchor: Anchors | None,
    pool: str | None,
    weights: FloatsLike | None,
) -> jax.Array:
    """The rows of `ids`, pooled or not. With an anchor, their cotangents accumulate."""
    if anchor is not None:
        # This zero leaves the ids as they are, but batches them under every enclosing vmap. A write
        # runs for every lane, and unbatched rows get the cotangent of all lanes together, which
        # would then be counted once a lane.
        ids = ids | shards.each("every_lane", np.uint32(0))[0]
    if pool is None:
        if weights is not None:
            raise js.SignatureError(f'{caller}: weights= needs pool="sum" or pool="mean"')
        return shards.read("lookup", ids) if anchor is None else _rows(shards, ids, None, anchor)
    if pool not in ("sum", "mean"):
        raise js.SignatureError(f"{caller}: 'pool' must be 'sum', 'mean' or None, not {pool!r}")
    shape = ids.shape[:-1]
    if not shape:
        raise js.SignatureError(f"{caller}: pool= needs ids with at least one axis, got one key")
    bag_weights = _bag_weights(caller, weights, shape)
    sums = _rows(shards, ids, bag_weights, anchor)
    if pool == "sum":
        return sums
    total = bag_weights.sum(axis=-1, keepdims=True)
    return jnp.where(total == 0, 0, sums / jnp.where(total == 0, 1, total))


def floats(
    caller: str, name: str, values: FloatsLike, shape: tuple[int, ...] | None = None
) -> HostOrDeviceArray:
    """`values` as float32, which must have `shape` if one is given."""
    array = values if isinstance(values, jax.Array) else np.asarray(values)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (np.floating, np.integer, np.bool_)):
        raise js.SignatureError(f"{caller}: '{name}' must be real numbers, not {array.dtype}")
    if shape is not None and array.shape != shape:
        raise js.SignatureError(f"{caller}: '{name}' has shape {array.shape}, but needs {shape}")
    return array if array.dtype == np.float32 else array.astype(np.float32)


def anchors(anchor: object) -> Anchors:
    """The float arrays in `anchor`."""
    leaves = [
        leaf
        for leaf in jax.tree.leaves(anchor)
        if isinstance(leaf, float)
        or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, np.inexact))
    ]
    if not leaves:
        raise js.SignatureError(
            "Table.embed: 'anchor' holds no float array. JAX runs a backward pass only for a call "
            "that something differentiated goes into, so pass one of the parameters that jax.grad "
            "is taken against: table.embed(ids, params['bias']). To only read, call lookup(ids)"
        )
    return leaves


def _bag_weights(caller: str, weights: FloatsLike | None, shape: tuple[int, ...]) -> jax.Array:
    array = floats(caller, "weights", 1.0 if weights is None else weights)
    try:
        return jnp.broadcast_to(array, shape)
    except (TypeError, ValueError):
        raise js.SignatureError(
            f"{caller}: 'weights' has shape {array.shape}, but 'ids' has shape {shape}"
        ) from None


@jax.custom_vjp
def _rows(
    shards: Shards,
    ids: HostOrDeviceArray,
    weights: HostOrDeviceArray | None,
    anchor: Anchors | None,
) -> jax.Array:
    """The rows of `ids`, or with `weights` each bag's weighted sum, as a differentiable call."""
    return _forward(shards, ids, weights)


def _forward(
    shards: Shards, ids: HostOrDeviceArray, weights: HostOrDeviceArray | None
) -> jax.Array:
    return shards.read("lookup", ids) if weights is None else shards.read("pool", ids, weights)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    """What the backward pass needs from the forward one."""

    shards: Shards
    ids: HostOrDeviceArray
    weights: HostOrDeviceArray | None
    version: jax.Array | None  # Of the rows that were read, if the weights are differentiated.
    accumulates: bool = dataclasses.field(metadata={"static": True})


def _rows_forward(*primals: CustomVJPPrimal) -> tuple[jax.Array, _Saved]:
    shards, ids, weights, anchor = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    differentiated = weights is not None and primals[2].perturbed
    version = shards.each("version")[0] if differentiated else None
    return _forward(shards, ids, weights), _Saved(shards, ids, weights, version, bool(anchor))


def _rows_backward(
    saved: _Saved, cotangent: jax.Array | SymbolicZero
) -> tuple[None, None, jax.Array | None, None]:
    """Gives the weights their gradient, and adds that of the rows to the table for `step`."""
    shards, ids, weights = saved.shards, saved.ids, saved.weights
    if isinstance(cotangent, SymbolicZero):
        return None, None, None, None
    of_weights = None
    if saved.version is not None:
        of_weights = shards.read("pool_transpose", ids, cotangent, saved.version)
    if saved.accumulates:
        _accumulate(shards, ids, weights, cotangent)
    return None, None, of_weights, None


def _accumulate(
    shards: Shards,
    ids: HostOrDeviceArray,
    weights: HostOrDeviceArray | None,
    cotangent: HostOrDeviceArray,
) -> None:
    if not ids.size:
        # Sends one empty bag, as `step` must know of this pass and no method sees an empty batch.
        ids, weights = np.zeros((0, 2), np.uint32), np.zeros(0, np.float32)
        cotangent = np.zeros(cotangent.shape[-1], np.float32)
    if weights is None:
        shards.write("accumulate", ids, cotangent)
    else:
        shards.write("accumulate_pooled", ids, weights, cotangent)


_rows.defvjp(_rows_forward, _rows_backward, symbolic_zeros=True)
