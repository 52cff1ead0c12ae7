"""Finds results that a kernel leaves unwritten, and arguments that it modifies."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxsplice._check.subject import Subject, difference, largest
from jaxsplice._core.masks import parts
from jaxsplice._jax.mlir import padded
from jaxsplice._kernels.kernel import Target
from jaxsplice._lowering import emit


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
    layout = call.batch_layout(subject.levels, subject.operands)
    arrays = emit.laid_out(call, layout, list(map(jnp.asarray, subject.operands)))
    operands, usual = list(map(np.asarray, arrays)), emit.describe(call, target, layout)
    updated = {result.in_place for result in signature.results}
    fresh = [i for i, result in enumerate(signature.results) if result.in_place is None]
    watched = [i for i in range(len(signature.arguments)) if i not in updated]
    # The usual call, with an extra operand for each fresh result, and a result for each argument.
    probe = dataclasses.replace(
        usual,
        aliases=(
            *usual.aliases,
            *((len(operands) + n, i) for n, i in enumerate(fresh)),
            *((i, len(call.results) + n) for n, i in enumerate(watched)),
        ),
        operand_orders=(
            *padded(usual.operand_orders, len(operands)),
            *(usual.result_orders[i] for i in fresh),
        ),
        result_orders=(*usual.result_orders, *(usual.operand_orders[i] for i in watched)),
        ordered=False,
    )
    types = [jax.ShapeDtypeStruct(layout.shape + like.shape, like.dtype) for like in call.results]
    program = jax.jit(lambda *xs: probe(xs, types + [xs[i] for i in watched]))

    def run(fill: int) -> list[tuple[np.ndarray, ...]]:
        """The results, and the watched arguments."""
        filled = [np.full(types[i].shape, fill).astype(types[i].dtype) for i in fresh]
        # Both parts of a complex number must show.
        filled = [x * (1 + 1j) if np.iscomplexobj(x) else x for x in filled]
        with jax.disable_jit(False):
            return parts(subject.run(program, *operands, *filled), len(types))

    try:
        (first, afterwards), (again, _), (other, _) = run(0), run(0), run(77)
    except Exception as error:
        # NumPy's refusal comes through XLA, which keeps nothing of an exception but its text.
        if "read-only" not in str(error):
            raise
        yield f"the function modifies an input, which is read-only; pass copy=True. {error}"
        return
    for i, argument in zip(watched, afterwards, strict=True):
        if _changed(argument, operands[i]).any():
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
