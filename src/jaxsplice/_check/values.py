"""Compares the ways of computing an op's results: eager, jitted, batched, and the reference."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxsplice._check.subject import Subject, guarded, largest, wide
from jaxsplice._core.levels import level_sizes
from jaxsplice._core.masks import only
from jaxsplice._core.types import is_inexact

_MOST_ITEMS = 8  # Of an implicit batch, to compare with calls of their own.


def problems(subject: Subject) -> Iterator[str]:
    jitted = subject.run(jax.jit(lambda *operands: subject(*operands)), *subject.operands)
    yield from subject.compare(
        "the jitted call disagrees with the eager one", jitted, subject.results
    )
    if subject.call.reference is not None:
        yield from guarded("the reference (defreference)", _reference(subject))
    how = "vmap (def_vmap)" if subject.call.definition.vmap.peek else "vmap"
    yield from guarded(how, _items(subject, how))
    everything = range(len(subject.names))
    subject = single_item(subject)  # A batching rule sees only the innermost level.
    for mapped in [[i] for i in everything] + [list(everything)] * (len(everything) > 1):
        names = ", ".join(f"'{subject.names[i]}'" for i in mapped)
        yield from guarded(f"{how} over {names}", _vmap(subject, mapped, f"{how} over {names}"))


def single_item(subject: Subject) -> Subject:
    """The call of the first item alone, if there is one."""
    sizes = level_sizes(subject.levels, subject.operands)
    if not (sizes and all(sizes)):
        return subject
    item = _item(subject, (0,) * len(sizes))
    return Subject(subject.call, [()] * len(item), item)


def nearby(
    subject: Subject, moved: Sequence[int], lane: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The operands for one lane of a batch, and their results. Only those in `moved` differ."""
    keys = [i for i, argument in enumerate(subject.call.signature.arguments) if argument.is_key]
    operands = list(subject.operands)
    for i in moved:  # Any words make a valid key.
        operands[i] = operands[i] ^ np.uint32(lane) if i in keys else _moved(operands[i], lane)
    try:
        return operands, subject.run(subject, *operands)
    except Exception:  # They are outside the function's domain.
        return subject.operands, subject.results


def _moved(x: np.ndarray, lane: int) -> np.ndarray:
    """Another value that is likely to be valid. No other integer is known to be.

    Signs, order and symmetry stay. Lane 1 is scaled. Lane 2 is also bent, for a function that
    ignores scale.
    """
    if not is_inexact(x):
        return x
    if not x.any():
        return np.full_like(x, lane / 32)
    size = np.nan_to_num(np.abs(wide(x)), posinf=0) / (largest(x) or 1)
    return np.asarray(x * (1 - lane / 32 * (2 - size) ** (lane - 1)), x.dtype)


def _item(subject: Subject, index: Sequence[int]) -> list[np.ndarray]:
    return [x[only(own, index)] for x, own in zip(subject.operands, subject.levels, strict=True)]


def _items(subject: Subject, how: str) -> Iterator[str]:
    sizes = level_sizes(subject.levels, subject.operands)
    last = [tuple(size - 1 for size in sizes)] * all(sizes)
    for index in [*itertools.islice(np.ndindex(*sizes), _MOST_ITEMS), *last] if sizes else []:
        what = f"{how} over the batch axes disagrees with a loop"
        expected = subject.run(subject.call, *_item(subject, index))
        for problem in subject.compare(what, [r[index] for r in subject.results], expected):
            yield f"{problem}, for item {list(index)}"
            return


def _vmap(subject: Subject, mapped: Sequence[int], what: str) -> Iterator[str]:
    cases, looped = zip(*(nearby(subject, mapped, lane) for lane in range(3)), strict=True)
    stacked = [
        np.stack(xs) if i in mapped else xs[0] for i, xs in enumerate(zip(*cases, strict=True))
    ]
    in_axes = tuple(0 if i in mapped else None for i in range(len(stacked)))
    actual = subject.run(jax.vmap(subject, in_axes), *stacked)
    expected = [np.stack(results) for results in zip(*looped, strict=True)]
    yield from subject.compare(f"{what} disagrees with a loop", actual, expected)


def _reference(subject: Subject) -> Iterator[str]:
    expected = subject.run(subject.reference, *subject.operands)
    what = "the kernel disagrees with the reference (defreference)"
    yield from subject.compare(what, subject.results, expected)
