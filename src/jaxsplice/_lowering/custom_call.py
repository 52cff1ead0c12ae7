"""One call from a compiled program into the runtime."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Effect, Primitive
from jax.extend.mlir import ir

from jaxsplice._core.types import Shaped
from jaxsplice._jax import effects, mlir
from jaxsplice._jax.mlir import AxisOrder
from jaxsplice._kernels import handlers
from jaxsplice._kernels.kernel import Target


@dataclass(frozen=True)
class CustomCall:
    """Everything about a custom call but its shapes, so it serves a shard as well as the whole.

    Exported programs hold its text, so a field may be added only at the end, and with a default.
    """

    title: str
    handler: str
    attributes: tuple[tuple[str, str], ...] = ()
    aliases: tuple[tuple[int, int], ...] = ()  # Pairs of an operand and the result that reuses it.
    # Operands and results past these are row-major.
    operand_orders: tuple[AxisOrder, ...] = ()
    result_orders: tuple[AxisOrder, ...] = ()
    ordered: bool = False

    @classmethod
    def of(
        cls,
        title: str,
        target: Target,
        *,
        attributes: Mapping[str, str] | None = None,
        aliases: Mapping[int, int] | None = None,
        operand_orders: Sequence[AxisOrder] = (),
        result_orders: Sequence[AxisOrder] = (),
        ordered: bool = False,
    ) -> "CustomCall":
        """The call of a kernel."""
        named = {"key": target.key, "statics": target.statics, **(attributes or {})}
        return cls(
            title,
            target.handler,
            tuple((name, value) for name, value in named.items() if value),
            tuple((aliases or {}).items()),
            tuple(operand_orders),
            tuple(result_orders),
            ordered,
        )

    def to_text(self) -> str:
        return json.dumps(dataclasses.astuple(self))

    @classmethod
    def from_text(cls, text: str | bytes) -> "CustomCall":
        title, handler, attributes, aliases, operands, results, ordered = json.loads(text)
        return cls(
            title,
            handler,
            tuple(map(tuple, attributes)),
            tuple(map(tuple, aliases)),
            tuple(order and tuple(order) for order in operands),
            tuple(order and tuple(order) for order in results),
            ordered,
        )

    def __call__(self, operands: Sequence[Array], results: Sequence[Shaped]) -> list[Array]:
        """Makes the call as it stands, from JAX code that is being lowered."""
        types = tuple(ShapedArray(like.shape, like.dtype) for like in results)
        return list(_custom_call_p.bind(*operands, call=self, results=types))

    def lower(self, context: mlir.Context, values: Sequence[ir.Value]) -> list[ir.Value]:
        # XLA names the instruction, and so its events in a profile, after its location.
        name = "fence" if self.handler == handlers.FENCE else self.title
        with ir.Location.name(f"{name}:", ir.Location.name(name)):
            return context.custom_call(
                self.handler,
                values,
                attributes={"op": self.title, **dict(self.attributes)},
                aliases=dict(self.aliases),
                operand_orders=_unless_empty(self.operand_orders, context.operands),
                result_orders=_unless_empty(self.result_orders, context.results),
                ordered=self.ordered,
            )


def _unless_empty(orders: Sequence[AxisOrder], arrays: Sequence[Shaped]) -> list[AxisOrder]:
    """An empty array has no order to speak of, and XLA aborts if it is asked for two."""
    pairs = zip(orders, arrays, strict=False)
    return [None if 0 in array.shape else order for order, array in pairs]


_custom_call_p = Primitive("jaxsplice_call")
_custom_call_p.multiple_results = True


@_custom_call_p.def_effectful_abstract_eval
def _abstract_eval(
    *operands: ShapedArray, call: CustomCall, results: Sequence[ShapedArray]
) -> tuple[Sequence[ShapedArray], set[Effect]]:
    # With every token, since XLA also miscompiles a shard_map whose only operand is one token.
    return results, set(effects.TOKENS) if call.ordered else set()


mlir.define_lowering(
    _custom_call_p, lambda context, values, call, results: call.lower(context, values)
)
