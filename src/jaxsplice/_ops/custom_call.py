"""One call from a compiled program into the runtime."""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.interpreters import mlir

from jaxsplice import _jax
from jaxsplice._kernels import handlers

Order = tuple[int, ...] | None
"""An array's axes from minor to major, or None for row-major."""


@dataclass(frozen=True)
class CustomCall:
    """Everything about a custom call but its shapes, so it serves a shard as well as the whole."""

    title: str
    handler: str
    attributes: tuple[tuple[str, str], ...] = ()
    aliases: tuple[tuple[int, int], ...] = ()  # Pairs of an operand and the result that reuses it.
    # Operands and results past these are row-major.
    operand_orders: tuple[Order, ...] = ()
    result_orders: tuple[Order, ...] = ()
    ordered: bool = False

    def to_text(self) -> str:
        return json.dumps(dataclasses.astuple(self))

    @classmethod
    def from_text(cls, text: str | bytes) -> "CustomCall":
        return cls(*_frozen(json.loads(text)))

    def __call__(self, operands: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """Makes the call as it stands, from JAX code that is being lowered."""
        types = tuple(jax.core.ShapedArray(like.shape, like.dtype) for like in results)
        return list(_custom_call_p.bind(*operands, call=self, results=types))

    def lower(self, ctx: Any, values: Sequence[Any]) -> list[Any]:
        tokens = [_jax.abstract_token] * self.ordered
        inner = ctx.replace(avals_in=[*ctx.avals_in, *tokens], avals_out=[*ctx.avals_out, *tokens])
        rule = jax.ffi.ffi_lowering(
            self.handler,
            operand_layouts=padded(self.operand_orders, len(inner.avals_in)),
            result_layouts=padded(self.result_orders, len(inner.avals_out)),
            operand_output_aliases=dict(self.aliases),
            has_side_effect=self.ordered,
        )
        token = [ctx.tokens_in.get(_jax.ORDERED)] if self.ordered else []
        # XLA names the instruction, and so its events in a profile, after its location.
        name = "fence" if self.handler == handlers.FENCE else self.title
        with mlir.ir.Location.name(f"{name}:", mlir.ir.Location.name(name)):
            results = list(rule(inner, *values, *token, op=self.title, **dict(self.attributes)))
        if self.ordered:
            ctx.set_tokens_out(
                ctx.tokens_in.update_tokens(mlir.TokenSet({_jax.ORDERED: results.pop()}))
            )
        return results


def padded(orders: Sequence[Order], count: int) -> list[Order]:
    return [*orders, *[None] * (count - len(orders))]


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


_custom_call_p = _jax.Primitive("jaxsplice_call")
_custom_call_p.multiple_results = True
_custom_call_p.def_effectful_abstract_eval(
    lambda *avals, call, results: (results, {_jax.ORDERED} if call.ordered else set())
)
mlir.register_lowering(_custom_call_p, lambda ctx, *values, call, results: call.lower(ctx, values))
