"""Lowering: what JAX tells a rule, and how a rule emits code."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import AbstractToken, Primitive
from jax.extend.mlir import ir, lower_with_sharding_in_types
from jax.extend.mlir.dialects import stablehlo
from jax.sharding import AbstractMesh
from numpy.typing import ArrayLike, DTypeLike

from jaxsplice._jax import effects, finished, meshes
from jaxsplice._jax.features import OPS, ORDER

_MLIR = "jax.interpreters.mlir"
_register = OPS.find(f"{_MLIR}:register_lowering")
_lower_function = OPS.find(f"{_MLIR}:lower_fun")
_element_type = OPS.find(f"{_MLIR}:dtype_to_ir_type")
constant: Callable[[ArrayLike], ir.Value] = OPS.find(f"{_MLIR}:ir_constant")
OPS.expect(f"{_MLIR}:SPMDAxisContext", "mesh", "manual_axes")
OPS.expect(f"{_MLIR}:ShardingContext", "num_devices")
OPS.expect(f"{_MLIR}:LoweringParameters", "for_export")
OPS.expect(
    f"{_MLIR}:LoweringRuleContext",
    *("module_context", "avals_in", "avals_out", "platforms", "replace"),
    *("tokens_in", "tokens_out", "set_tokens_out"),
)
OPS.expect(
    f"{_MLIR}:ModuleContext",
    *("axis_context", "platforms", "lowering_parameters", "keepalives", "add_keepalive"),
    "shape_poly_state",
)

_TokenSet = ORDER.find(f"{_MLIR}:TokenSet")
_token_type = ORDER.find(f"{_MLIR}:token_type")
_TOKEN: AbstractToken = ORDER.find("jax._src.core:abstract_token")
ORDER.expect(f"{_MLIR}:TokenSet", "get", "update_tokens")
ORDER.expect(f"{_MLIR}:ModuleContext", "module", "symbol_table", "host_callbacks")

FILLS_SIZES_IN_SHARD_MAP = jax.__version_info__ >= (0, 12)
"""Otherwise jaxlib fails on a call of symbolic size there, and crashes if a cond is near it."""

_DONATED = ("tf.aliasing_output", "jax.buffer_donor")  # Attributes of a program's arguments.

# JAX drops what a custom_partitioning's code keeps alive, before XLA has loaded that code.
_kept_for_partitioner: list[object] = []

HostCallbacks = list[Callable[..., Sequence[object]]]
"""The Python functions that a program's callbacks name by index."""

AxisOrder = tuple[int, ...] | None
"""An array's axes in memory, from minor to major, or None for row-major."""


@dataclass
class _Tokens:
    """The latest token of each ordered effect, as a rule emits one call after another."""

    latest: Any


class Context:
    """One primitive as it is lowered: its types, and the program that it is part of."""

    def __init__(self, jax_context: Any, platform: str | None) -> None:
        self._context, self._program = jax_context, jax_context.module_context
        self._tokens = _Tokens(jax_context.tokens_in)
        self.operands: Sequence[ShapedArray] = jax_context.avals_in
        self.results: Sequence[ShapedArray] = jax_context.avals_out
        self.platform: str = platform or "/".join(jax_context.platforms or self._program.platforms)

    def with_types(
        self, operands: Sequence[ShapedArray], results: Sequence[ShapedArray]
    ) -> "Context":
        """The context of one step of this rule. Its ordered calls take their turn with ours."""
        step = copy.copy(self)
        step.operands, step.results = operands, results
        return step

    @property
    def for_export(self) -> bool:
        return bool(self._program.lowering_parameters.for_export)

    @property
    def takes_symbolic_shard_map(self) -> bool:
        """Whether a shard_map of ours may hold whatever sizes the program has."""
        return FILLS_SIZES_IN_SHARD_MAP or not self._program.shape_poly_state.dim_vars

    @property
    def is_only_for_cpu(self) -> bool:
        """Whether the program is. Part of a GPU program may also have the `platform` "cpu"."""
        return tuple(self._program.platforms) == ("cpu",)

    def donates(self, like: ir.Type) -> bool:
        """Whether the program may overwrite an argument of this type."""
        main = self._program.symbol_table["main"]
        if "arg_attrs" not in main.attributes:
            return False
        return any(
            own == like and any(name in ir.DictAttr(notes) for name in _DONATED)
            for own, notes in zip(main.type.inputs, main.arg_attrs, strict=True)
        )

    @property
    def shard_map_mesh(self) -> AbstractMesh | None:
        """The mesh of the shard_map that this code is inside, if any."""
        axes = self._program.axis_context
        return axes.mesh.abstract_mesh if isinstance(axes, meshes.InShardMap) else None

    @property
    def manual_axes(self) -> frozenset[str]:
        """The mesh axes that a shard_map holds."""
        return frozenset(self._program.axis_context.manual_axes if self.shard_map_mesh else ())

    @property
    def is_one_shard(self) -> bool:
        """Whether the whole program is the code that a custom_partitioning runs on each shard."""
        return self.shard_map_mesh is not None and finished.is_for_partitioner(self.module)

    @property
    def total_devices(self) -> int:
        mesh = self.shard_map_mesh
        return int(mesh.size if mesh else self._program.axis_context.num_devices)

    @property
    def lacks_mesh_devices(self) -> bool:
        """Whether JAX compiles the program for other devices than the shard_map around this has."""
        compiled_for = ir.IntegerAttr(self.module.operation.attributes["mhlo.num_partitions"]).value
        return compiled_for != self.total_devices and not self.is_one_shard

    @property
    def automatic_devices(self) -> int:
        """The number of devices over which XLA will partition this code."""
        sizes = self.shard_map_mesh.shape if self.shard_map_mesh else {}
        return self.total_devices // math.prod(sizes[name] for name in self.manual_axes)

    @property
    def module(self) -> ir.Module:
        return self._program.module

    @property
    def host_callbacks(self) -> HostCallbacks:
        return cast(HostCallbacks, self._program.host_callbacks)

    def keep_alive(self, value: object) -> None:
        """Ties `value` to the program, both as lowered and as compiled."""
        if self.is_one_shard:
            _kept_for_partitioner.append(value)
        else:
            self._program.add_keepalive(value)

    def when_lowered(self, finish: finished.Finish) -> None:
        """Has `finish` read or change the whole program, once it is complete."""
        finished.call_when_lowered(self._program, finish)

    def lower(
        self, function: Callable[..., Sequence[ArrayLike]], values: Sequence[ir.Value]
    ) -> list[ir.Value]:
        """Emits a JAX function of the operands."""
        inner = self._inner(self.operands, self.results)
        results = _lower_function(function)(inner, *values)
        self._tokens.latest = inner.tokens_out
        return list(results)

    def with_new_tokens(self) -> "Context":
        """A context for ordered calls that come after nothing, and that nothing else follows."""
        step = copy.copy(self)
        step._tokens = _Tokens(_TokenSet(dict.fromkeys(effects.TOKENS, stablehlo.create_token())))
        return step

    def custom_call(
        self,
        handler: str,
        values: Sequence[ir.Value],
        *,
        attributes: Mapping[str, str],
        aliases: Mapping[int, int],
        operand_orders: Sequence[AxisOrder],
        result_orders: Sequence[AxisOrder],
        ordered: bool,
    ) -> list[ir.Value]:
        """Emits a call of an FFI handler. An ordered one takes and gives the token last."""
        token_types = [_TOKEN] if ordered else []
        inner = self._inner([*self.operands, *token_types], [*self.results, *token_types])
        lowering = jax.ffi.ffi_lowering(
            handler,
            operand_layouts=padded(operand_orders, len(inner.avals_in)),
            result_layouts=padded(result_orders, len(inner.avals_out)),
            operand_output_aliases=dict(aliases),
            has_side_effect=ordered,
        )
        rule = cast(Callable[..., Sequence[ir.Value]], lowering)
        if not ordered:
            return list(rule(inner, *values, **attributes))
        tokens = self._tokens.latest
        *results, token = rule(inner, *values, tokens.get(effects.ORDERED), **attributes)
        self._tokens.latest = tokens.update_tokens(_TokenSet({effects.ORDERED: token}))
        return results

    def sharded_as(self, value: ir.Value, aval: ShapedArray) -> ir.Value:
        """`value`, held to the explicit mesh axes of its type."""
        return lower_with_sharding_in_types(self._context, value, aval)

    def shield_from_cache(self) -> None:
        """Keeps a program that takes a token on several devices out of JAX's persistent cache.

        jaxlib 0.10 crashes when it serializes one. JAX stores no program that has a callback, so
        this adds an unused one. JAX would not export that, so there the program's caller adds it.
        """
        program = self._program
        if jax.__version_info__ >= (0, 12) or program.host_callbacks or self.for_export:
            return
        if _token_type() in program.symbol_table["main"].type.inputs:
            program.add_host_callback(lambda: None)

    def _inner(self, operands: Sequence[object], results: Sequence[object]) -> Any:
        return self._context.replace(
            avals_in=operands, avals_out=results, tokens_in=self._tokens.latest, tokens_out=None
        )


def define_lowering(
    primitive: Primitive,
    rule: Callable[..., Sequence[ir.Value]],
    *,
    platforms: Sequence[str] = (),
    cacheable: bool = True,
) -> None:
    """`rule(context, values, **params)` emits the primitive, and gives its results.

    When a program is for several platforms, the rule runs once for each of `platforms`, and once
    for the rest. Unless `cacheable`, its code is emitted in place, not as a function.
    """

    def on(platform: str | None) -> Callable[..., Sequence[ir.Value]]:
        def lower(jax_context: Any, *values: ir.Value, **params: object) -> Sequence[ir.Value]:
            context = Context(jax_context, platform)
            results = rule(context, values, **params)
            jax_context.set_tokens_out(context._tokens.latest)
            return results

        return lower

    with OPS.setting_up("a known way to register a lowering"):
        for platform in (*platforms, None):
            _register(primitive, on(platform), platform, cacheable=cacheable)


def padded(orders: Sequence[AxisOrder], count: int) -> list[AxisOrder]:
    """`orders`, and row-major for the rest of `count` arrays."""
    return [*orders, *[None] * (count - len(orders))]


def tensor_type(shape: Sequence[int], dtype: DTypeLike) -> ir.RankedTensorType:
    return ir.RankedTensorType.get(shape, _element_type(np.dtype(dtype)))
