"""Finds results that a kernel leaves unwritten, and arguments that it modifies."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxsplice._check.subject import Subject, difference, largest
from jaxsplice._kernels.kernel import Target
from jaxsplice._ops.custom_call import CustomCall
from jaxsplice._ops.items import level_sizes, union
from jaxsplice._ops.lowering import memory_order


def problems(subject: Subject) -> Iterator[str]:
    call = subject.call
    target = call.kernel.target(call.variant, call.statics, subject.platform)
    if target is not None:
        yield from _probe(subject, target)


def _probe(subject: Subject, target: Target) -> Iterator[str]:
    """Calls the kernel with its results filled beforehand, and reads its arguments afterwards."""
    call, signature = subject.call, subject.call.signature
    if call.receiver is not None:
        subject.results  # noqa: B018  (the probe has no token, so wait for earlier writes)
    sizes, count = level_sizes(subject.axes, subject.operands), len(signature.arguments)
    updated = {r.in_place: i for i, r in enumerate(signature.results) if r.in_place is not None}
    fresh = [i for i, result in enumerate(signature.results) if result.in_place is None]
    watched = [i for i in range(count) if i not in updated]

    operands = list(subject.operands)
    for i, (array, own) in enumerate(zip(signature.arguments, subject.axes, strict=False)):
        core = call.operands[i].shape
        leading = tuple(n if has else 1 for n, has in zip(sizes, own, strict=True))
        operands[i] = operands[i].reshape(leading + core)
        if array.takes_batch or i in updated:
            operands[i] = np.broadcast_to(operands[i], sizes + core)
    shared = [
        own for own, a in zip(subject.axes, signature.arguments, strict=False) if not a.takes_batch
    ]
    attributes = {"key": target.key, "statics": target.statics}
    attributes["loops"] = str(len(sizes) * any(union(shared)))
    attributes["object"] = call.receiver.type if call.receiver else ""
    argument_orders = [memory_order(array, len(sizes)) for array in signature.arguments]
    result_orders = [memory_order(array, len(sizes)) for array in signature.results]
    probe = CustomCall(
        call.title,
        target.handler,
        tuple((name, value) for name, value in attributes.items() if value),
        aliases=(
            *updated.items(),
            *((len(operands) + n, i) for n, i in enumerate(fresh)),
            *((i, len(call.results) + n) for n, i in enumerate(watched)),
        ),
        operand_orders=(
            *argument_orders,
            *[None] * (len(operands) - count),
            *(result_orders[i] for i in fresh),
        ),
        result_orders=(*result_orders, *(argument_orders[i] for i in watched)),
    )
    types = [jax.ShapeDtypeStruct(sizes + like.shape, like.dtype) for like in call.results]
    program = jax.jit(lambda *xs: probe(xs, types + [xs[i] for i in watched]))

    def run(fill: int) -> Any:
        filled = [np.full(types[i].shape, fill).astype(types[i].dtype) for i in fresh]
        # Both parts of a complex number must show.
        filled = [x * (1 + 1j) if np.iscomplexobj(x) else x for x in filled]
        with jax.disable_jit(False):
            return subject.run(program, *operands, *filled)

    try:
        first, again, other = run(0), run(0), run(77)
    except Exception as error:
        if "read-only" not in str(error):
            raise
        yield f"the function modifies an input, which is read-only; pass copy=True. {error}"
        return
    for n, i in enumerate(watched):
        if _changed(first[len(types) + n], operands[i]).any():
            name = subject.names[i]
            yield (
                f"the kernel modifies its input '{name}'. Copy it to ctx.scratch first, or declare"
                f" the result in place, as '-> {name}'"
            )
    for i in range(len(types)):
        # A sum over threads may round differently each time, so only repeatable changes count.
        differs = _changed(first[i], other[i]) & ~_changed(first[i], again[i])
        untouched = differs & (first[i] == 0)
        if untouched.any() or _far(subject, first[i][differs], other[i][differs]):
            yield (
                f"the kernel leaves {subject.label(i)} partly unwritten, or reads it before"
                f" writing it: {differs.sum()} of {differs.size} elements, the first at"
                f" {np.argwhere(differs)[0].tolist()}. Results do not start as zeros"
            )
        elif _far(subject, first[i], again[i]):
            yield f"{subject.label(i)} changes between calls with the same arguments"


def _far(subject: Subject, a: np.ndarray, b: np.ndarray) -> bool:
    return difference(a, b, subject.epsilon ** (2 / 3) * largest(a)) is not None


def _changed(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Which elements differ in any bit."""
    a_bytes, b_bytes = (np.frombuffer(x.tobytes(), np.uint8) for x in (a, b))
    return np.asarray((a_bytes != b_bytes).reshape(*a.shape, a.dtype.itemsize).any(-1))
