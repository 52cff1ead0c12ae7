"""Which object a method call reaches inside shard_map."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from jaxsplice import _jax
from jaxsplice._errors import Error
from jaxsplice._kernels.kernel import Access
from jaxsplice._ops import sharding
from jaxsplice._ops.definition import Receiver

if TYPE_CHECKING:
    from jaxsplice._ops.call import Call


def admit(call: "Call", operands: Sequence[Any]) -> Sequence[Any]:
    """Refuses a method call that has no one object to go to, and marks a handle that varies."""
    if call.receiver is None:
        return operands
    title, own, held = call.title, dict(call.receiver.mesh_axes), _held()
    cure = f"{call.signature.owner}.per_device(mesh, {_spelled(own | held)}, ...)" if held else ""
    if not own.items() <= held.items():
        where = f"inside one over {held}" if held else "outside"
        raise Error(
            f"{title}: the handle is from {call.signature.owner}.per_device, so call its methods"
            f" inside a jax.shard_map over {own}, not {where}"
        )
    if call.kernel.access is Access.WRITE and held and not own:
        raise Error(
            f"{title} writes to one object, which the devices of a shard_map would share in no"
            f" order. Give each its own with {cure}, or write outside shard_map"
        )
    for name in copies(call):
        if not _jax.check_vma.value:
            reason, first = "cannot be checked", "Pass check_vma=True"
        elif any(name in jax.typeof(x).manual_axis_type.varying for x in operands):
            reason, first = "differ", "Combine them first, as with jax.lax.psum"
        else:
            continue
        raise Error(
            f"{title} writes to an object that the devices along {name!r} share, so they must pass"
            f" the same arguments, but these {reason}. {first}, or give each device its own object"
            f" with {cure}"
        )
    return [*operands[:-1], sharding.vary(operands[-1], own)]


def copies(call: "Call") -> tuple[Any, ...]:
    """The axes of the enclosing shard_map along which devices make the same write."""
    if call.receiver is None or call.kernel.access is not Access.WRITE:
        return ()
    own = dict(call.receiver.mesh_axes)
    return tuple(name for name, size in _held().items() if name not in own and size > 1)


def _held() -> dict[Any, int]:
    mesh = jax.sharding.get_abstract_mesh()
    return {name: mesh.shape[name] for name in mesh.manual_axes}


def local_id(receiver: Receiver, handle: Any) -> Any:
    """The id of this device's object. It agrees with `id_at`."""
    if not receiver.mesh_axes:
        return handle
    index = jax.lax.axis_index(tuple(name for name, _ in receiver.mesh_axes))
    return handle ^ jnp.pad((index + 1).astype(handle.dtype)[None], (handle.size - 1, 0))


def id_at(base: tuple[int, ...], index: int) -> tuple[int, ...]:
    """The id of the object at `index` of the mesh axes."""
    return (*base[:-1], base[-1] ^ (index + 1))


def _spelled(axes: dict[Any, int]) -> str:
    return repr(tuple(axes) if len(axes) > 1 else next(iter(axes)))
