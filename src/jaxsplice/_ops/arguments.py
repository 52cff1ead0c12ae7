"""Checks the arrays of a call against the signature, and finds its items."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsplice._errors import SignatureError
from jaxsplice._ops.call import Call
from jaxsplice._ops.definition import Definition, Receiver
from jaxsplice._ops.function import Type, type_of
from jaxsplice._ops.items import Axes
from jaxsplice._signature import ArraySpec, Given, Signature, Statics, bind_shapes, choose_variant
from jaxsplice._signature.sizes import OPERATIONS

# Python's own min and max cannot compare the symbolic sizes of jax.export.
_OPERATIONS = {**OPERATIONS, "min": jax.core.min_dim, "max": jax.core.max_dim}
_NUMBERS = (bool, int, float, complex)


def call_op(
    definition: Definition,
    statics: Statics,
    receiver: Receiver | None,
    operands: Sequence[Any],
) -> Any:
    """Calls an op under whatever trace is active. `operands` ends with a method's handle."""
    call, axes, arrays = prepare(definition, statics, receiver, operands)
    results = call.bind(axes, arrays)
    if call.signature.returns_tuple:
        return tuple(results)
    return results[0] if results else None


def prepare(
    definition: Definition, statics: Statics, receiver: Receiver | None, operands: Sequence[Any]
) -> tuple[Call, list[Axes], list[Any]]:
    """The call on one item, and each operand with its levels."""
    signature = definition.kernel.signature
    count = len(signature.arguments)
    passed = list(zip(signature.arguments, operands[:count], strict=True))
    given = [_given(signature, argument, value) for argument, value in passed]
    variant = choose_variant(signature, given, jax.config.jax_enable_x64)
    arrays = [
        _adapted(signature, argument, value, signature.dtype(argument, variant).value)
        for argument, value in passed
    ]
    sizes = {**(receiver.sizes if receiver else {}), **statics}
    shapes = bind_shapes(signature, variant, [a.shape for a in arrays], sizes, _OPERATIONS)

    def types(declared: Sequence[ArraySpec], cores: Sequence[Any]) -> tuple[Type, ...]:
        pairs = zip(declared, cores, strict=True)
        return tuple(Type(core, signature.dtype(array, variant).value) for array, core in pairs)

    axes = []
    for index, argument in enumerate(signature.arguments):
        leading = arrays[index].shape[: arrays[index].ndim - argument.rank]
        missing = len(shapes.batch) - len(leading)
        own = [size == full for size, full in zip(leading, shapes.batch[missing:], strict=True)]
        axes.append((False,) * missing + tuple(own))
        if not all(own):
            arrays[index] = jnp.squeeze(arrays[index], [i for i, has in enumerate(own) if not has])
    handle = list(operands[count:])
    call = Call(
        definition,
        definition.serial,
        variant,
        statics,
        receiver,
        types(signature.arguments, shapes.arguments) + tuple(map(type_of, handle)),
        types(signature.results, shapes.results),
    )
    return call, axes + [(False,) * len(shapes.batch)] * len(handle), arrays + handle


def _given(signature: Signature, argument: ArraySpec, value: Any) -> Given:
    if isinstance(value, np.ndarray | np.generic):
        # Not jax.typeof, which would narrow a 64-bit array silently.
        return Given(value.dtype, getattr(value, "weak_type", False))
    if isinstance(value, jax.Array) or (isinstance(value, _NUMBERS) and hasattr(value, "dtype")):
        aval = jax.typeof(value)
        return Given(aval.dtype, aval.weak_type)
    for number in _NUMBERS:
        if isinstance(value, number):
            return Given(jax.dtypes.canonicalize_dtype(number), True)
    raise SignatureError(
        f"{signature.title}: '{argument.name}' must be an array or a number, not"
        f" {type(value).__name__}; write jnp.asarray({argument.name}) ({argument})"
    )


def _adapted(signature: Signature, argument: ArraySpec, value: Any, dtype: np.dtype) -> Any:
    if isinstance(value, jax.Array):
        weak = jax.typeof(value).weak_type
        return jax.lax.convert_element_type(value, dtype) if weak else value
    try:
        return np.asarray(value, dtype)
    except OverflowError:
        raise SignatureError(
            f"{signature.title}: '{argument.name}' is {value}, which does not fit in {dtype}"
            f" ({argument})"
        ) from None
