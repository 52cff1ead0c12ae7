"""One use of `js.pure_callback`, and how it meets each transformation."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jaxsplice._callback.results import LeafChecker, carrier, store_leaves
from jaxsplice._core.avals import gathered
from jaxsplice._core.definition import Definition
from jaxsplice._core.function import Function
from jaxsplice._core.levels import Levels, level_sizes, union
from jaxsplice._core.masks import Mask, only
from jaxsplice._core.types import ArrayType, type_of
from jaxsplice._errors import Error
from jaxsplice._jax import traces
from jaxsplice._kernels.python import HostKernel, HostOptions
from jaxsplice._ops.call import Call
from jaxsplice._ops.eager import check_special_values
from jaxsplice._signature import Statics
from jaxsplice._signature.fixed import Fixed, fixed_signature

_LOOPS = ("sequential", "sequential_unrolled")
VMAP_METHODS = (None, *_LOOPS, "expand_dims", "broadcast_all", "legacy_vectorized")


# Code written for jax.pure_callback catches these built-in types.
class BadValue(Error, ValueError):
    pass


class _NoVmapMethod(Error, NotImplementedError):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class Callback(Function):
    """A Python function whose one item is the whole of each array.

    Outside a program it is simply called, so nothing is compiled. Inside one it becomes a host op.
    """

    name: str
    function: Callable[..., object]  # Takes the flat operands.
    wanted: PyTreeDef  # The structure of the results.
    result_types: tuple[ArrayType, ...]
    vmap_method: str | None
    operand_types: tuple[ArrayType, ...] = ()  # `apply` fills these in.
    made_with_x64: bool = field(default_factory=lambda: bool(jax.enable_x64.value))

    @property
    def title(self) -> str:
        return self.name

    @property
    def operands(self) -> tuple[ArrayType, ...]:
        return self.operand_types

    @property
    def results(self) -> tuple[ArrayType, ...]:
        return self.result_types

    @property
    def x64(self) -> bool:
        return self.made_with_x64

    def __repr__(self) -> str:
        return self.name

    def apply(self, operands: Sequence[Array]) -> list[Array]:
        """Calls the function once, on these arrays."""
        if traces.at_top_level() and all(map(_is_local, operands)):
            return self._call_now([()] * len(operands), operands)
        if not self.results:
            return []
        whole = list(map(gathered, operands))
        return dataclasses.replace(self, operand_types=tuple(map(type_of, whole)))(*whole)

    def check_vmap(self, batched: Mask) -> Mask:
        if self.vmap_method is None and any(batched):
            raise _NoVmapMethod(
                f"{self.name}: under vmap, js.pure_callback needs vmap_method=, one of"
                f" {VMAP_METHODS[1:]}"
            )
        return batched

    def bind(self, levels: Sequence[Levels], operands: Sequence[Array]) -> list[Array]:
        if self.vmap_method in _LOOPS or not any(union(levels)):
            return super().bind(levels, operands)
        # Every other method makes the vmap's axis part of the item, so there is only this level.
        (size,) = level_sizes(levels, operands)
        leading = {"expand_dims": (1,), "broadcast_all": (size,)}.get(str(self.vmap_method))
        expanded = [
            operand if has or leading is None else jax.lax.broadcast(operand, leading)
            for operand, (has,) in zip(operands, levels, strict=True)
        ]
        stacked = tuple(ArrayType((size, *like.shape), like.dtype) for like in self.results)
        found = dataclasses.replace(self, result_types=stacked).apply(expanded)
        return self.as_results(levels, operands, found)

    def one_item(self, *operands: Array) -> NoReturn:
        """Only derivatives ask for this."""
        raise BadValue(
            f"{self.name}: js.pure_callback has no JVP. Call it inside jax.custom_jvp or"
            " jax.custom_vjp, or use js.host and attach a rule"
        )

    def expand_final(self, levels: Sequence[Levels], operands: Sequence[Array]) -> list[Array]:
        carried = [operand.astype(carrier(operand.dtype)) for operand in operands]
        pairs = zip(self._call.bind(levels, carried), self.results, strict=True)
        return [result.astype(like.dtype) for result, like in pairs]

    def run_eagerly(self, levels: tuple[Levels, ...], operands: Sequence[Array]) -> list[Array]:
        if all(map(_is_local, operands)):
            return self._call_now(levels, operands)
        with jax.disable_jit(False):  # Only a program can gather what other processes hold.
            return jax.jit(functools.partial(self.expand_final, levels))(operands)

    def _call_now(self, levels: Sequence[Levels], operands: Sequence[Array]) -> list[Array]:
        sizes, arrays = level_sizes(levels, operands), list(map(np.asarray, operands))
        results = [np.empty(sizes + like.shape, carrier(like.dtype)) for like in self.results]
        for index in np.ndindex(sizes):
            pairs = zip(arrays, levels, strict=True)
            item = [np.array(each[only(own, index)]) for each, own in pairs]
            place = f" (at index {index} of the batch)" if index else ""
            try:
                returned = self.function(*item)
            except Exception as error:
                if place:
                    error.add_note(f"{self.name} raised this{place}")
                raise
            try:
                store_leaves(returned, self.wanted, [each[(*index, ...)] for each in results])
            except Error as error:
                raise Error(f"{self.name}: {error}{place}") from None
        narrowed = [
            result.astype(like.dtype, copy=False)
            for result, like in zip(results, self.results, strict=True)
        ]
        placed = list(jax.device_put(narrowed, _placement(operands)))
        check_special_values(self.name, placed)
        return placed

    @functools.cached_property
    def _call(self) -> Call:
        """The host op. It is made only for a program, as its key changes those of later ones."""
        sizes = [n for like in self.operands + self.results for n in like.shape]
        if any(map(jax.export.is_symbolic_dim, sizes)):
            raise Error(f"{self.name} cannot be exported, because it is a Python function")
        operands, results = _carried(self.operands), _carried(self.results)
        signature = fixed_signature(self.name, operands, results, returns_tuple=len(results) != 1)
        function, dtypes = self.function, [like.dtype for like in self.operands]
        if dtypes != [dtype for _, dtype in operands]:
            function = functools.partial(_with_dtypes, function, dtypes)
        options = HostOptions(copy=True, calls_jax=True)
        checker = LeafChecker(signature, self.wanted)
        definition = Definition(HostKernel(signature, function, options, checker=checker))
        return Call(
            definition,
            definition.uid,
            variant=(),
            statics=Statics({}),
            receiver=None,
            operand_types=tuple(ArrayType(*each) for each in operands),
            result_types=tuple(ArrayType(*each) for each in results),
        )


def _carried(types: Sequence[ArrayType]) -> list[Fixed]:
    return [(like.shape, carrier(like.dtype)) for like in types]


def _with_dtypes(
    function: Callable[..., object], dtypes: Sequence[np.dtype], *arrays: np.ndarray
) -> object:
    return function(*map(np.ndarray.astype, arrays, dtypes))


def _is_local(array: Array) -> bool:
    return getattr(array, "is_fully_addressable", True)


def _placement(operands: Sequence[Array]) -> jax.sharding.Sharding | None:
    """Where a program would leave the results: on the devices of a committed operand."""
    for operand in operands:
        if getattr(operand, "committed", False):
            sharding = operand.sharding
            mesh = getattr(sharding, "mesh", None)
            return sharding if mesh is None else jax.NamedSharding(mesh, jax.P())
    return None
