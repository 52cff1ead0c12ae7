"""Compares the ways of computing an op's results: eager, jitted, batched, and the reference."""

import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxsplice._check.subject import Subject, guarded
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


def nearby(x: np.ndarray, step: int) -> np.ndarray:
    """Another value for an argument. Scaling keeps most valid; no other integer is known to be."""
    return np.asarray(x * (1 - step / 32), x.dtype) if is_inexact(x) else x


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
    cases = [
        [nearby(x, step) if i in mapped else x for i, x in enumerate(subject.operands)]
        for step in range(3)
    ]
    try:
        looped = [subject.run(subject, *case) for case in cases]
    except Exception:
        cases, looped = [subject.operands] * 3, [subject.results] * 3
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
