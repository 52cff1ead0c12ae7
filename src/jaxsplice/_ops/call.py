"""A call of an op on one item."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxsplice._errors import Error
from jaxsplice._kernels import cuda
from jaxsplice._kernels.kernel import Access, Kernel
from jaxsplice._ops import fallback, linearity, placement, rules, sharding
from jaxsplice._ops.definition import Definition, Receiver
from jaxsplice._ops.function import Emit, Function, Mask, Reverse, Type, trace
from jaxsplice._ops.items import Axes, ItemFunction, map_items_to, union
from jaxsplice._ops.lowering import call_kernel
from jaxsplice._signature import Signature, Statics, Variant

# The ops whose batching rule is being applied. Inside its rule, an op batches in the default way.
_expanding: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar(
    "expanding", default=frozenset()
)


@dataclass(frozen=True, repr=False)
class Call(Function):
    """Its operands are the signature's arguments, then a method's handle."""

    # A weak proxy in an op's own compiled programs: JAX's caches would otherwise keep the op alive.
    definition: Definition = field(compare=False)
    serial: int
    variant: Variant
    statics: Statics
    receiver: Receiver | None
    operand_types: tuple[Type, ...]
    result_types: tuple[Type, ...]

    @property
    def kernel(self) -> Kernel:
        return self.definition.kernel

    @property
    def signature(self) -> Signature:
        return self.kernel.signature

    @property
    def title(self) -> str:
        return self.signature.title

    @property
    def operands(self) -> tuple[Type, ...]:
        return self.operand_types

    @property
    def results(self) -> tuple[Type, ...]:
        return self.result_types

    @property
    def effects(self) -> frozenset[Any]:
        return self.kernel.effects

    @property
    def twin(self) -> ItemFunction | None:
        return rules.reference(self)

    def __repr__(self) -> str:
        return f"{self.title}({self.statics!r})" if self.statics else self.title

    def item(self, *operands: Any) -> Sequence[Any]:
        return self(*operands)

    def bind(self, axes: Sequence[Axes], operands: Sequence[Any]) -> list[Any]:
        if not self.effects:  # A call with effects runs once, so it gathers every axis anyway.
            sharding.check_core_axes(self.signature, axes, operands)
        operands = placement.admit(self, operands)
        if self._uses_vmap_rule(axes):
            self._check_vmap_rule(axes, operands)
        return super().bind(axes, operands)

    def evaluate(self, axes: tuple[Axes, ...], operands: Sequence[Any]) -> list[Any]:
        return self.definition.evaluate(self, axes, operands)

    def lower(self, platform: str, axes: Sequence[Axes], emit: Emit) -> Any:
        if not self._uses_vmap_rule(axes):
            return emit(lambda *operands: self._run_on(platform, axes, operands))
        with self._inside_vmap_rule():  # This also covers lowering the calls that the rule makes.
            return emit(lambda *operands: rules.apply_vmap(self, axes, operands))

    def _run_on(self, platform: str, axes: Sequence[Axes], operands: Sequence[Any]) -> list[Any]:
        target = self.kernel.target(self.variant, self.statics, platform)
        if target is not None:
            return call_kernel(self, target, axes, operands)
        if self.twin is not None and not self.effects:
            return map_items_to(self.twin, axes, operands, self.result_axes(axes))
        on_cpu = self.kernel.target(self.variant, self.statics, "cpu")
        if on_cpu is not None and platform == "cuda":
            return call_kernel(self, cuda.staged(on_cpu), axes, operands)
        if self.kernel.is_python and not self.effects:
            return fallback.call_back(self, axes, operands)
        twin = f", or give it a pure-JAX twin with {self.title}.defreference(fn)"
        raise Error(
            f"{self.title} has no kernel for {platform}. Run it on another device"
            + twin * (not self.effects)
        )

    def check_vmap(self, batched: Mask) -> Mask:
        arguments = self.signature.arguments
        if any(batched[len(arguments) :]):
            raise Error(
                f"{self.title}: a handle cannot be batched by vmap. Close over it, or give it"
                " in_axes=None. JAX also batches it in a cond or while_loop whose lanes differ, so"
                " call the method outside those"
            )
        if self.kernel.access is not Access.WRITE:
            return batched
        if not self.signature.takes_batch:
            raise Error(
                f"{self.title} writes to its object, so under vmap it must take the whole batch in"
                f" one call. Add '...' to its signature, or call it in lax.scan. jacfwd and"
                f" hessian use vmap too, with a lane for each direction ({self.signature})"
            )
        # Each lane writes, even if all write the same values.
        return batched if any(batched) else (*(a.takes_batch for a in arguments), False)

    def linear_groups(self) -> Sequence[tuple[int, ...]]:
        return tuple(self.definition.rules.transposes)

    def forward_rule(self, perturbed: Mask) -> ItemFunction | None:
        return rules.jvp(self, perturbed) or linearity.jvp(self, perturbed)

    def reverse_rule(self, perturbed: Mask) -> Reverse | None:
        return rules.vjp(self, perturbed)

    def transpose(
        self, axes: Sequence[Axes], operands: Sequence[Any], linear: Mask, cotangents: Sequence[Any]
    ) -> list[Any]:
        return linearity.transpose(self, axes, operands, linear, cotangents)

    def _uses_vmap_rule(self, axes: Sequence[Axes]) -> bool:
        return (
            any(union(axes))
            and self.definition.rules.vmap is not None
            and self.serial not in _expanding.get()
        )

    @contextlib.contextmanager
    def _inside_vmap_rule(self) -> Iterator[None]:
        token = _expanding.set(_expanding.get() | {self.serial})
        try:
            yield
        finally:
            _expanding.reset(token)

    def _check_vmap_rule(self, axes: Sequence[Axes], operands: Sequence[Any]) -> None:
        """The rule is applied at lowering, but its mistakes are reported where the op is called."""
        types = [Type(operand.shape, operand.dtype) for operand in operands]
        with self._inside_vmap_rule():
            jaxpr = trace(self.title, lambda *xs: rules.apply_vmap(self, axes, xs), types)
        if not jaxpr.effects <= self.effects:
            raise Error(f"{self.title}: its def_vmap rule has side effects that the op does not")
