"""Checks calls whose sizes are symbolic.

A module writes each such size as `?`, so it does not say which are equal. Trying some sizes finds
most mismatches at once. What keeps memory safe is an assertion added to the program, which JAX
evaluates whenever it compiles the program for actual sizes.
"""

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import jax
from jax.export import Exported
from jax.extend import mlir
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from jaxsplice._errors import SignatureError
from jaxsplice._jax.mlir import FILLS_SIZES_IN_SHARD_MAP
from jaxsplice._lowering.modules import SHARD_MAP, Module
from jaxsplice._relink.calls import StoredCall
from jaxsplice._relink.fit import Fit, refusal
from jaxsplice._signature import Signature, Size
from jaxsplice._signature.sizes import Formula

_VARIABLE = re.compile(r"\b[A-Za-z_]\w*\b(?!\()")
# The first size and the step between sizes: odd ones, then ones that most divisors divide.
_SAMPLES = ((5, 2), (48, 48))


def samples(exported: Exported) -> Iterator[bytes]:
    """The program's module as specialised for a few choices of sizes, if it accepts them."""
    for first, step in _SAMPLES:
        sizes = defaultdict[str, int](itertools.count(first, step).__next__)
        try:
            yield _specialised(exported, sizes)
        except (ValueError, NotImplementedError, jax.errors.JaxRuntimeError):
            continue  # The sizes break a constraint, or the program needs devices that we lack.


def _specialised(exported: Exported, sizes: defaultdict[str, int]) -> bytes:
    arrays = []
    for aval in exported.in_avals:
        text = _VARIABLE.sub(lambda name: str(sizes[name[0]]), ",".join(map(str, aval.shape)))
        arrays.append(jax.ShapeDtypeStruct(jax.export.symbolic_shape(text), aval.dtype))
    args, kwargs = jax.tree.unflatten(exported.in_tree, arrays)
    traced = jax.jit(exported.call).trace(*args, **kwargs)
    text = traced.lower(lowering_platforms=exported.platforms[:1]).as_text()
    return mlir.refine_polymorphic_shapes(
        text.encode(),
        enable_shape_assertions=True,
        validate_static_shapes=True,
        enable_shardy=True,
    )


def refuse_in_shard_map(module: ir.Module, calls: Sequence[StoredCall]) -> None:
    """A JAX that cannot run a call of symbolic size there would crash on our assertion."""
    if FILLS_SIZES_IN_SHARD_MAP:
        return
    symbolic = {
        call.operation: call.title
        for call in calls
        if any(None in each.shape for each in (*call.arguments, *call.results))
    }
    for outer, call in Module(module).around(symbolic).items():
        if outer.name == SHARD_MAP:
            raise SignatureError(
                f"js.relink: the program calls {symbolic[call]} with a symbolic size inside"
                " shard_map, which needs JAX 0.12. Upgrade JAX, or export it with fixed sizes"
            )


def assert_pending(call: StoredCall, signature: Signature, fit: Fit) -> None:
    """Adds an assertion after the call for each condition that could not be checked yet."""
    operation = call.operation
    with ir.InsertionPoint.after(operation), operation.location:
        for condition in fit.pending:
            size = _emit(condition.size, fit)
            equal = [_compare(size, "EQ", _emit(each, fit)) for each in condition.allowed]
            message = refusal(signature, f"{condition.subject} cannot have size {{0}} here")
            stablehlo.custom_call(
                [],
                [functools.reduce(stablehlo.or_, equal), size],
                "shape_assertion",
                has_side_effect=True,
            ).attributes["error_message"] = ir.StringAttr.get(message)


def _emit(size: Size, fit: Fit) -> ir.Value:
    """Computes a size in the program, as a 64-bit scalar."""
    i64 = ir.IntegerType.get_signless(64)
    scalar = ir.RankedTensorType.get([], i64)
    if isinstance(size, str):
        buffer, axis = fit.symbols[size]
        return stablehlo.convert(scalar, stablehlo.get_dimension_size(buffer.value, axis))
    if not isinstance(size, Formula):
        return stablehlo.constant(
            ir.DenseElementsAttr.get_splat(scalar, ir.IntegerAttr.get(i64, size))
        )
    left, right = _emit(size.left, fit), _emit(size.right, fit)
    if size.operation != "//":
        operations = {
            "+": stablehlo.add,
            "-": stablehlo.subtract,
            "*": stablehlo.multiply,
            "min": stablehlo.minimum,
            "max": stablehlo.maximum,
        }
        return operations[size.operation](left, right)
    # StableHLO rounds towards zero, so what Python would drop is subtracted first. Dividing by zero
    # gives a size that nothing has.
    by_zero = _compare(right, "EQ", _emit(0, fit))
    right = stablehlo.select(by_zero, _emit(1, fit), right)
    dropped = stablehlo.remainder(stablehlo.add(stablehlo.remainder(left, right), right), right)
    quotient = stablehlo.divide(stablehlo.subtract(left, dropped), right)
    return stablehlo.select(by_zero, _emit(-(2**40), fit), quotient)


def _compare(left: ir.Value, direction: str, right: ir.Value) -> ir.Value:
    return stablehlo.compare(left, right, stablehlo.ComparisonDirectionAttr.get(direction))
