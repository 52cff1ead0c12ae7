"""Linear and multilinear ops. Transposing swaps an operand with the results, to any order."""

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jaxsplice._ops import rules
from jaxsplice._ops.function import (
    Function,
    Mask,
    MissingRule,
    Type,
    filled,
    replaced,
    trace,
    vjp_of,
    zeros,
)
from jaxsplice._ops.items import Axes, ItemFunction, only, sum_items

if TYPE_CHECKING:
    from jaxsplice._ops.call import Call


def jvp(function: Function, perturbed: Mask) -> ItemFunction | None:
    """The product rule, if every perturbed operand is one in which the function is linear."""
    moving = set(only(perturbed, range(len(perturbed))))
    groups = [group for group in function.linear_groups() if moving.intersection(group)]
    if not moving <= {index for group in groups for index in group}:
        return None

    def forward(*operands: Any) -> list[Any]:
        primals = operands[: len(perturbed)]
        tangents = replaced([None] * len(perturbed), perturbed, operands[len(perturbed) :])
        terms = []
        for group in groups:
            varied = list(primals)
            for i in group:
                varied[i] = tangents[i] if perturbed[i] else zeros(function.operands[i])
            terms.append(only(function.differentiable, function(*varied)))
        sums = [functools.reduce(operator.add, each) for each in zip(*terms, strict=True)]
        return [*function(*primals), *sums]

    return forward


def pull_back(
    function: Function,
    item: Any,
    axes: Sequence[Axes],
    operands: Sequence[Any],
    linear: Mask,
    cotangents: Sequence[Any],
    chunk: bool = True,
) -> list[Any]:
    """Transposes a batch, given `item(operands, cotangents)` for one item.

    Linear operands are None, as are zero cotangents.
    """
    known = tuple(not flag for flag in linear)
    present = tuple(cotangent is not None for cotangent in cotangents)
    result_axes = only(function.differentiable, function.result_axes(axes))

    def one(*values: Any) -> Sequence[Any]:
        split = sum(known)
        return item(
            replaced(operands, known, values[:split]), replaced(cotangents, present, values[split:])
        )

    return sum_items(
        one,
        only(known, axes) + only(present, result_axes),
        only(known, operands) + only(present, cotangents),
        only(linear, axes),
        [chunk * math.prod(t.shape) * t.dtype.itemsize for t in only(linear, function.operands)],
    )


def transpose(
    call: "Call",
    axes: Sequence[Axes],
    operands: Sequence[Any],
    linear: Mask,
    cotangents: Sequence[Any],
) -> list[Any]:
    wanted = only(linear, range(len(linear)))
    group = _group_with(call, wanted)

    def item(values: list[Any], cotangents: list[Any]) -> list[Any]:
        found = Transposed(call, group).apply(values, cotangents)
        return [found[group.index(index)] for index in wanted]

    return pull_back(call, item, axes, operands, linear, cotangents, not call.effects)


def _group_with(call: "Call", wanted: Sequence[int]) -> tuple[int, ...]:
    for group in call.linear_groups():
        if set(wanted) <= set(group):
            return group
    names = tuple(call.signature.arguments[index].name for index in wanted)
    wrt = repr(names if len(names) > 1 else names[0])
    raise MissingRule(
        f"{call.title} has no transpose with respect to {wrt}. If it is linear in that, add"
        f" {call.title}.deftranspose(rule, wrt={wrt})"
    )


@dataclass(frozen=True, repr=False)
class Transposed(Function):
    """Takes the call's operands outside `group`, then its cotangents; gives those of `group`."""

    call: "Call"
    group: tuple[int, ...]

    @property
    def title(self) -> str:
        return self.call.title

    @cached_property
    def _others(self) -> Mask:
        return tuple(index not in self.group for index in range(len(self.call.operands)))

    @cached_property
    def _cotangents(self) -> tuple[Type, ...]:
        return only(self.call.differentiable, self.call.results)

    @property
    def operands(self) -> tuple[Type, ...]:
        return only(self._others, self.call.operands) + self._cotangents

    @property
    def results(self) -> tuple[Type, ...]:
        return tuple(self.call.operands[index] for index in self.group)

    @cached_property
    def effects(self) -> frozenset[Any]:
        return frozenset(trace(self.title, self.item, self.operands).effects)

    @property
    def twin(self) -> ItemFunction | None:
        twin = self.call.twin
        if twin is None:
            return None
        reverse = vjp_of(twin, tuple(not other for other in self._others))

        def transposed(*operands: Any) -> list[Any]:
            values, cotangents = self._split(operands, list(map(zeros, self.call.operands)))
            found = reverse.backward(reverse.forward(*values)[1], cotangents)
            return [found[sorted(self.group).index(index)] for index in self.group]

        return transposed

    def __repr__(self) -> str:
        return f"transpose({self.call!r})"

    def apply(self, values: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        """Binds one item, given a value for each operand of the call outside `group`."""
        return self(*only(self._others, values), *filled(cotangents, self._cotangents))

    def item(self, *operands: Any) -> Sequence[Any]:
        return rules.transpose(self.call, self.group, *self._split(operands, self.call.operands))

    def linear_groups(self) -> Sequence[tuple[int, ...]]:
        places = only(self._others, range(len(self._others)))
        others = [group for group in self.call.linear_groups() if group != self.group]
        own = tuple(range(len(places), len(self.operands)))
        return [own, *(tuple(map(places.index, group)) for group in others)]

    def transpose(
        self, axes: Sequence[Axes], operands: Sequence[Any], linear: Mask, cotangents: Sequence[Any]
    ) -> list[Any]:
        places = only(self._others, range(len(self._others)))
        wanted = only(linear[: len(places)], places)
        if wanted and any(linear[len(places) :]):
            return super().transpose(axes, operands, linear, cotangents)

        def item(operands: list[Any], cotangents: list[Any]) -> Sequence[Any]:
            values, own = self._split(operands, self.call.operands)
            for index, value in zip(self.group, filled(cotangents, self.results), strict=True):
                values[index] = value
            if not wanted:
                results = only(self.call.differentiable, self.call(*values))
                return only(linear[len(places) :], results)
            group = _group_with(self.call, wanted)
            found = Transposed(self.call, group).apply(values, own)
            return [found[group.index(index)] for index in wanted]

        return pull_back(self, item, axes, operands, linear, cotangents, not self.effects)

    def _split(self, operands: Sequence[Any], gaps: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The call's operands, with `gaps` in place of the group, and its cotangents."""
        count = sum(self._others)
        return replaced(gaps, self._others, operands[:count]), list(operands[count:])
