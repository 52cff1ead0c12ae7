"""How the types of an op's operands and results follow the sharding of its batch axes.

JAX's types, or avals, carry the explicit axes of a mesh and, inside shard_map, the axes over which
a value varies. Automatic axes are left to XLA: see `_lowering/per_shard.py`.
"""

from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.sharding import AbstractMesh, ManualAxisType, NamedSharding, PartitionSpec

from jaxsplice._core.levels import Levels, union
from jaxsplice._core.masks import only, parts
from jaxsplice._core.types import Shape, Shaped, zeros
from jaxsplice._errors import SignatureError
from jaxsplice._jax import meshes
from jaxsplice._jax.meshes import MeshAxes
from jaxsplice._signature import Signature


def align(title: str, levels: Sequence[Levels], operands: Sequence[Array]) -> Sequence[Array]:
    """Gives all operands the same sharding on each level, and the same varying axes.

    The transposes of these casts are what sum the cotangent of a replicated operand.
    """
    avals = list(map(jax.typeof, operands))
    mesh = mesh_of(avals)
    if mesh.manual_axes:
        _refuse_partial_sums(title, avals)
    if mesh.explicit_axes:
        sharded = _level_axes(title, levels, avals)
        operands = [
            _resharded(operand, mesh, (*only(own, sharded), *_spec(aval)[sum(own) :]))
            for operand, aval, own in zip(operands, avals, levels, strict=True)
        ]
    return meshes.vary_together(*operands)


def _refuse_partial_sums(title: str, avals: Sequence[ShapedArray]) -> None:
    """Each device would apply the function to its own term, and JAX take that for the whole."""
    for aval in avals:
        if names := tuple(sorted(aval.manual_axis_type.unreduced)):
            raise SignatureError(
                f"{title}: an argument is unreduced over {names}, so each device has only a term of"
                f" it. Sum it first, with jax.lax.psum(x, {names})"
            )


def check_core_axes(
    signature: Signature, levels: Sequence[Levels], arguments: Sequence[Array]
) -> None:
    """Refuses an argument whose items are split over an explicit mesh axis."""
    for declared, own, argument in zip(signature.arguments, levels, arguments, strict=True):
        batch, core = parts(_spec(jax.typeof(argument)), sum(own))
        name = next((name for name in core if name is not None), None)
        if name is not None:
            cure = f"jax.P({', '.join(map(repr, (*batch, *[None] * declared.rank)))})"
            if jax.sharding.get_abstract_mesh().empty:  # JAX then takes no spec by itself.
                cure = f"jax.NamedSharding(mesh, {cure})"
            raise SignatureError(
                f"{signature.title}: a core axis of '{declared.name}' is sharded over {name!r}, but"
                f" the function needs each item whole ({declared}). Shard only batch axes, or"
                f" gather it with jax.sharding.reshard({declared.name}, {cure})"
            )


def result_aval(
    shape: Shape,
    dtype: np.dtype,
    own: Levels,
    levels: Sequence[Levels],
    operands: Sequence[ShapedArray],
) -> ShapedArray:
    """The type of a result that has the levels `own`."""
    spec = only(own, _level_axes("", levels, operands)) if own else ()
    spec += (None,) * (len(shape) - len(spec))
    return ShapedArray(
        shape,
        dtype,
        sharding=NamedSharding(mesh_of(operands), PartitionSpec(*spec)),
        manual_axis_type=ManualAxisType(varying=varying_axes(operands)),
    )


def varying_axes(avals: Iterable[ShapedArray]) -> frozenset[str]:
    """The axes of a shard_map over which any of these arrays differs between devices."""
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def broadcast_sharding(
    batch: Shape, order: Sequence[int], levels: Sequence[Levels], operands: Sequence[Array]
) -> NamedSharding | None:
    """The sharding of an operand whose batch axes are the levels in `order`, or have size 1."""
    avals = list(map(jax.typeof, operands))
    mesh = mesh_of(avals)
    if not mesh.explicit_axes:
        return None
    sharded = _level_axes("", levels, avals)
    spec = [None if size == 1 else sharded[at] for at, size in zip(order, batch, strict=True)]
    return NamedSharding(mesh, PartitionSpec(*spec))


def conform(value: Array, aval: ShapedArray) -> Array:
    """Casts what a rule computed to the type that it stands for. A constant, say, does not vary."""
    mesh = aval.sharding.mesh
    if mesh.empty:
        return value
    if mesh.explicit_axes:
        value = _resharded(value, mesh, _spec(aval))
    return vary(value, aval.manual_axis_type.varying)


def type_among(like: Shaped, arrays: Sequence[Array]) -> ShapedArray:
    """The type of one item's array, in a call that also has these. All vary over the same axes."""
    return result_aval(like.shape, like.dtype, (), (), list(map(jax.typeof, arrays)))


def filled_among(
    values: Sequence[Array | None], types: Sequence[Shaped], arrays: Sequence[Array]
) -> list[Array]:
    """`values`, with zeros of the `type_among` those arrays in place of None."""
    return [
        conform(zeros(like), type_among(like, arrays)) if value is None else value
        for value, like in zip(values, types, strict=True)
    ]


def varying_as(values: Iterable[Array], arrays: Sequence[Array]) -> list[Array]:
    """`values`, marked as differing over every axis that any of `arrays` differs over."""
    names = varying_axes(map(jax.typeof, arrays))
    return [vary(value, names) for value in values]


def gathered(value: Array) -> Array:
    """`value`, replicated over any explicit axes."""
    aval = jax.typeof(value)
    mesh = aval.sharding.mesh
    return _resharded(value, mesh, (None,) * aval.ndim) if mesh.explicit_axes else value


def vary(value: Array, names: Iterable[str]) -> Array:
    """`value`, marked as differing over these axes of the enclosing shard_map."""
    missing = set(names) - jax.typeof(value).manual_axis_type.varying
    if not missing or not meshes.tracks_varying_axes():
        return value
    order = jax.sharding.get_abstract_mesh().axis_names
    return jax.lax.pcast(value, tuple(name for name in order if name in missing), to="varying")


def mesh_of(avals: Sequence[ShapedArray]) -> AbstractMesh:
    """The current mesh, or else that of the first array which has one."""
    found = [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)]
    return next((mesh for mesh in found if not mesh.empty), found[0])


def _spec(aval: ShapedArray) -> tuple[MeshAxes, ...]:
    spec = meshes.partitions(aval.sharding.spec)
    return (*spec, *[None] * (aval.ndim - len(spec)))


def _resharded(value: Array, mesh: AbstractMesh, spec: tuple[MeshAxes, ...]) -> Array:
    aval = jax.typeof(value)
    if _spec(aval) == spec and not (aval.sharding.spec.unreduced or aval.sharding.spec.reduced):
        return value
    return jax.sharding.reshard(value, NamedSharding(mesh, PartitionSpec(*spec)))


def _level_axes(
    title: str, levels: Sequence[Levels], avals: Sequence[ShapedArray]
) -> list[MeshAxes]:
    """The explicit mesh axes over which each level is sharded, or None."""
    found: list[MeshAxes] = [None] * len(union(levels))
    for own, aval in zip(levels, avals, strict=True):
        for level, name in zip(only(own, range(len(own))), _spec(aval), strict=False):
            if name is not None and found[level] not in (None, name):
                raise _conflict(title, f"one batch axis over both {found[level]!r} and {name!r}")
            found[level] = found[level] if name is None else name
    used = [n for entry in found for n in (entry if isinstance(entry, tuple) else [entry])]
    for name in used:
        if name is not None and used.count(name) > 1:
            raise _conflict(title, f"two batch axes over the same mesh axis, {name!r}")
    return found


def _conflict(title: str, problem: str) -> SignatureError:
    return SignatureError(
        f"{title}: its arguments shard {problem}. Make them agree with jax.sharding.reshard"
    )
