"""Reading rows, and what the backward pass does with their cotangents.

The rules wrap the routing between shards, so JAX never differentiates a collective.
"""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

import jaxsplice as js
from jaxsplice.embedding._feature import Feature
from jaxsplice.embedding._layout import typed_like
from jaxsplice.embedding._pooling import normalised
from jaxsplice.embedding._shards import Shards
from jaxsplice.embedding._tables import Group, group, groups
from jaxsplice.embedding._types import HostOrDeviceArray

Anchors = list[float | HostOrDeviceArray]
"""Values being differentiated. Passing them in is what makes JAX run a read's backward pass."""

_T = TypeVar("_T")
_ZERO = np.zeros((), np.uint32)


def read(
    tables: Sequence[Shards], features: Sequence[Feature], anchor: Anchors | None
) -> list[jax.Array]:
    """The rows of each feature, pooled or not. With an anchor, their cotangents accumulate."""
    reads, order = [], []
    # These vary in a loop as the anchor does, but have no derivative.
    marks = [jnp.isnan(each) for each in anchor or () if isinstance(each, jax.core.Tracer)]
    for member in groups(tables):
        own = [index for index, each in enumerate(features) if each.table in member.places]
        order += own
        adopted = jax.tree.map(_canonical, member.adopt([features[f] for f in own]))
        after = [*marks, *(each.words for each in adopted)]
        # This zero batches the rows under every enclosing vmap. A write runs for every lane, and
        # unbatched rows get the cotangent of all lanes together, which would then be counted once
        # a lane.
        lanes = member.group.every_lane(after, "embed") if anchor and own else _ZERO
        reads.append(_Read(member.group, adopted, lanes))
    has_floats = any(each.weights is not None or each.default is not None for each in features)
    by_group = _rows(reads, anchor) if anchor or has_floats else _forward(reads)
    sums = dict(zip(order, (each for own in by_group for each in own), strict=True))
    return [normalised(group([tables[f.table]]), f, sums[i]) for i, f in enumerate(features)]


def _canonical(leaf: object) -> object:
    """JAX 0.12 fails if `custom_vjp` gets a NumPy array straight from vmap. The copy is free."""
    return jnp.copy(leaf) if isinstance(leaf, jax.core.Tracer) else leaf


def anchors(caller: str, anchor: object) -> Anchors:
    """The float arrays in `anchor`."""
    leaves = [
        leaf
        for leaf in jax.tree.leaves(anchor)
        if isinstance(leaf, float)
        or (hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, np.inexact))
    ]
    if not leaves:
        raise js.SignatureError(
            f"{caller}: 'anchor' holds no float array. JAX runs a backward pass only for a call "
            "that something differentiated goes into, so pass one of the parameters that jax.grad "
            "is taken against: table.embed(ids, params['bias']). To only read, call lookup(ids)"
        )
    return leaves


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Read:
    """One group's part of a call."""

    group: Group
    features: list[Feature]
    lanes: HostOrDeviceArray


@jax.custom_vjp
def _rows(reads: list[_Read], anchor: Anchors | None) -> list[list[jax.Array]]:
    """Each bag's weighted sum of rows, as a differentiable call."""
    return _forward(reads)


def _forward(reads: list[_Read]) -> list[list[jax.Array]]:
    return [each.group.read(each.features, each.lanes) if each.features else [] for each in reads]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Saved:
    """What the backward pass needs from the forward one."""

    reads: list[_Read]
    # For each feature whose weights are differentiated, the version of the rows that were read.
    versions: list[list[jax.Array | None]]
    accumulates: bool = dataclasses.field(metadata={"static": True})


def _rows_forward(*primals: list[CustomVJPPrimal]) -> tuple[list[list[jax.Array]], _Saved]:
    reads, anchor = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
    moves = jax.tree.map(lambda primal: primal.perturbed, primals[0])
    if any(each.default for read in moves for each in read.features):
        raise js.Error("lookup has no derivative in 'default'; pass stop_gradient(default)")
    for read in reads:
        read.features[:] = [
            dataclasses.replace(
                each, weights=_checked(each.weights), default=_checked(each.default)
            )
            for each in read.features
        ]
    versions = [
        [
            read.group.tables[each.table].each("version")[0] if each.weights else None
            for each in moving.features
        ]
        for read, moving in zip(reads, moves, strict=True)
    ]
    # JAX may cut an empty result off from the loss, and then never run the backward pass that
    # `step` asks for. It would add nothing, so it is counted now.
    if anchor and not all(each.bags for read in reads for each in read.features):
        for read in reads:
            read.group.accumulate([], [])
    # An enclosing derivative sees this rule, not `_rows`, so its cotangents would miss the table.
    rows = jax.tree.map(lambda each: _checked(each, *anchor or ()), _forward(reads))
    return rows, _Saved(reads, versions, bool(anchor))


def _rows_backward(
    saved: _Saved, cotangents: list[list[jax.Array | SymbolicZero]]
) -> tuple[list[_Read], None]:
    """Gives the weights their gradients, and adds those of the rows to the tables for `step`."""
    results = jax.tree.map(lambda _: None, saved.reads)
    if all(isinstance(each, SymbolicZero) for own in cotangents for each in own):
        return results, None
    for read, versions, own, result in zip(
        saved.reads, saved.versions, cotangents, results, strict=True
    ):
        used = {
            f: _checked(each)
            for f, each in enumerate(own)
            if not isinstance(each, SymbolicZero) and (saved.accumulates or versions[f] is not None)
        }
        for f, cotangent in used.items():
            if (version := versions[f]) is not None:
                weights = _of_weights(read.group, read.features[f], cotangent, version)
                result.features[f] = dataclasses.replace(result.features[f], weights=weights)
        if saved.accumulates:
            read.group.accumulate([read.features[f] for f in used], list(used.values()))
    return results, None


def _of_weights(
    group: Group, feature: Feature, cotangent: jax.Array, version: jax.Array
) -> jax.Array:
    assert feature.weights is not None
    gradient = group.weigh(feature, cotangent)
    group.tables[feature.table].each("require_version", version)
    return typed_like(gradient, feature.weights, gradient.ndim)


def _checked(value: _T, *sources: object) -> _T:
    """`value`, which refuses a second derivative in itself or in any of `sources`.

    That would otherwise be lost, or reach a method that the user has never heard of.
    """
    traced = [each for each in (value, *sources) if isinstance(each, jax.core.Tracer)]
    # Before JAX 0.12, differentiating a scan strips the rule from a custom_jvp in its body, unless
    # a checkpoint hides it.
    return jax.checkpoint(_first_order, prevent_cse=False)(value, traced) if traced else value


@jax.custom_jvp
def _first_order(value: _T, watched: Sequence[object]) -> _T:
    return value


def _refuse_second(
    primals: tuple[jax.Array, Sequence[object]], tangents: tuple[object, Sequence[object]]
) -> tuple[jax.Array, object]:
    if not all(isinstance(each, SymbolicZero) for each in tangents[1]):
        raise js.Error(
            "embed has no second derivative, nor has lookup in 'weights' or 'default'. Call"
            " lookup(ids) with neither, and weigh and pool its rows in JAX"
        )
    return _first_order(*primals), tangents[0]


_first_order.defjvp(_refuse_second, symbolic_zeros=True)
_rows.defvjp(_rows_forward, _rows_backward, symbolic_zeros=True)
