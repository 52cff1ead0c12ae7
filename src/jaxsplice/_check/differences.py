"""Directional derivatives by finite differences, with an estimate of their error."""

import itertools
from dataclasses import dataclass

import numpy as np

from jaxsplice._check.subject import Subject, largest, wide


@dataclass(frozen=True)
class Estimate:
    value: np.ndarray  # NaN where the result itself is not finite.
    error: float  # Infinite if no step gave an estimate.


def direction(subject: Subject, x: np.ndarray, relative: bool) -> np.ndarray:
    """Each element's step is a power of two near its own size, so that adding it is exact.

    Unless `relative`, small elements get larger steps, so that their derivatives count too.
    """
    size = np.abs(np.nan_to_num(wide(x), posinf=0, neginf=0))
    floor = largest(x) / 16 or 1
    size = np.where(size > (0 if relative else floor), size, floor)
    return np.asarray(wide(subject.like(x)) * 2 ** np.floor(np.log2(size)), x.dtype)


def estimates(subject: Subject, index: int, along: np.ndarray) -> list[Estimate]:
    """For each result, the estimate at the step where neighbouring steps agree best.

    The choice never looks at the rule, so a wrong rule cannot pass by meeting a bad estimate.
    """
    x, steps = subject.operands[index], [1 / 4]
    while (steps[-1] > 32 * subject.epsilon and len(steps) < 16) or len(steps) < 4:
        steps.append(steps[-1] / 4)

    def at(step: float) -> list[np.ndarray]:
        try:
            moved = np.asarray(wide(x) + step * wide(along), x.dtype)
            return list(map(wide, subject.run(subject, *subject.varying(index, moved))))
        except Exception:  # The step left the function's domain.
            return [np.full(result.shape, np.nan) for result in subject.results]

    with np.errstate(all="ignore"):
        central = [[(a - b) / (2 * h) for a, b in zip(at(h), at(-h), strict=True)] for h in steps]
        return [
            _best([row[i] for row in central], steps, result, subject.epsilon)
            for i, result in enumerate(subject.results)
        ]


def _best(
    central: list[np.ndarray], steps: list[float], result: np.ndarray, epsilon: float
) -> Estimate:
    finite = np.isfinite(wide(result))
    refined = [(16 * fine - coarse) / 15 for coarse, fine in itertools.pairwise(central)]
    best = Estimate(np.full(result.shape, np.nan), np.inf)
    for value, finer, step in zip(refined, refined[1:], steps[1:], strict=False):
        error = np.abs(value - finer)[finite].max(initial=0) + epsilon * largest(result) / step
        if error < best.error:
            best = Estimate(np.where(finite, value, np.nan), float(error))
    return best
