"""Watches the operators that a function calls, for randomness and for writes.

PyTorch's private names all stay in this module and in `_autograd`.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from jaxsplice._errors import Error

EVAL_CURE = "call module.eval(), and wrap the module after that"


class Impure(Error):
    """JAX may drop, merge or repeat a call, and the backward pass runs the function again."""


Bypasses = Callable[[Tensor], bool]
"""Whether a tensor is a parameter that the caller's `params` do not replace."""

_SETS_DATA = vars(torch._C.TensorBase)["data"].__set__


@dataclass(frozen=True)
class Operation:
    """One call of an operator."""

    name: str  # As in "aten::add".
    arguments: Mapping[str, object]  # By name, with the defaults.
    read: Sequence[torch.UntypedStorage]
    written: Sequence[torch.UntypedStorage]
    run: Callable[[], object]


def dataless_mode() -> FakeTensorMode:
    """Under it, operators make tensors that have shapes but no data."""
    return FakeTensorMode(allow_non_fake_inputs=True)


class Noticing(TorchFunctionMode):
    """Shows each function and attribute of tensors, as some of them reach no operator."""

    def __init__(
        self,
        notice: Callable[[Callable[..., object], Sequence[Any]], None],
        returned: Callable[[], None] = lambda: None,
    ) -> None:
        super().__init__()
        self._notice, self._returned = notice, returned

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        self._notice(func, args)
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._returned()


class Watcher(TorchDispatchMode):
    """Refuses a function that is not pure."""

    def __init__(self, title: str, bypasses: Bypasses) -> None:
        super().__init__()
        self._title, self._bypasses = title, bypasses
        self._own = weakref.WeakSet[torch.UntypedStorage]()  # The memory that the call may write.
        self._caller: Callable[..., object] | None = None  # TorchScript's operators have none.

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self, Noticing(self._notice, self._returned):
            yield

    def _notice(self, method: Callable[..., object], args: Sequence[Any]) -> None:
        self._caller = method
        if method == _SETS_DATA:
            self._check_own(storages_in(args[:1]), "an assignment to .data")

    def _returned(self) -> None:
        self._caller = None

    def _check_own(self, written: Sequence[torch.UntypedStorage], writer: object) -> None:
        if not all(each in self._own for each in written):
            raise Impure(
                f"{self._title} is not pure: {writer} changes a tensor that outlives the call. For"
                f" batch norm, {EVAL_CURE}. Otherwise return the new value"
            )

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        schema, kwargs = func._schema, kwargs or {}
        named = {each.name: each.default_value for each in schema.arguments}
        named |= dict(zip(named, args, strict=False)) | kwargs
        if torch.Tag.nondeterministic_seeded in func.tags and _draws(named):
            raise Impure(
                f"{self._title} is not pure: it draws random numbers, in {func}. For dropout,"
                f" {EVAL_CURE}. Otherwise draw them with jax.random, and pass them in"
            )
        if any(map(self._bypasses, tensors_in(named.values()))):
            raise Impure(
                f"{self._title} reaches a parameter through a closure or a list, or a tensor that"
                " was computed from one, where `params` cannot replace it. Read the parameter from"
                " the module's attribute in forward(), or detach what is meant to be a constant"
            )
        read = storages_in(named.values())
        written = storages_in(named[name] for name in _written_by(schema, named))
        self._check_own(written, func)
        run = functools.partial(func, *args, **kwargs)
        returned = self._run(Operation(schema.name, named, read, written, run))
        adopts = func is torch.ops.aten.lift_fresh.default  # What torch.tensor() has just made.
        # A view that has no data may have another storage than its source.
        adopts |= bool(read) and read[0] in self._own and not written
        if adopts or not any(each.alias_info for each in schema.returns):
            self._own.update(storages_in([returned]))
        return returned

    def _run(self, operation: Operation) -> object:
        return operation.run()


def _draws(named: Mapping[str, object]) -> bool:
    """Attention and some activations are marked as random even where that is switched off."""
    return not any(named.get(name, 1) == 0 for name in ("dropout_p", "train", "training"))


def _written_by(schema: Any, named: Mapping[str, object]) -> list[str]:
    names = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
    if named.get("training") and "momentum" in named:  # Batch norm does not declare these.
        names += [name for name in ("running_mean", "running_var") if name in named]
    return names


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def storages_in(values: object) -> list[torch.UntypedStorage]:
    tensors = tensors_in(values)
    return [each.untyped_storage() for each in tensors if each.layout == torch.strided]
