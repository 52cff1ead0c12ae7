"""What a program needs to know of an op: its kernel and its rules."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax

from jaxsplice._kernels.kernel import Kernel

Rule = Callable[..., Any]


@dataclass(frozen=True)
class JvpRule:
    rule: Rule
    batched: bool
    symbolic_zeros: bool


@dataclass(frozen=True)
class VjpRule:
    fwd: Rule
    bwd: Rule
    symbolic_zeros: bool


@dataclass(frozen=True)
class TransposeRule:
    rule: Rule
    returns_tuple: bool


@dataclass(frozen=True)
class Rules:
    jvp: JvpRule | None = None
    vjp: VjpRule | None = None
    # By the indices of the arguments in which the op is jointly linear.
    transposes: Mapping[tuple[int, ...], TransposeRule] = field(default_factory=dict)
    vmap: Rule | None = None
    reference: Rule | None = None


class Receiver(Protocol):
    """The static part of the handle that a method is called on. It is hashable."""

    @property
    def type(self) -> str:
        """The object's class and sizes, which the runtime checks."""

    @property
    def sizes(self) -> Mapping[str, int]: ...

    @property
    def mesh_axes(self) -> tuple[tuple[Any, int], ...]:
        """The names and sizes of the axes along which each device has its own object."""

    def wrap(self, leaf: Any) -> Any:
        """The handle whose array is `leaf`."""

    def lowered(self, ctx: Any) -> None:
        """Told of each method call that enters a compiled program."""


class Definition:
    _serials = itertools.count()

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.serial = next(self._serials)
        self.evaluate: Callable[..., list[Any]]  # The compiled form of a call; set by the op.
        self._rules = Rules()
        self._consulted = False

    @property
    def rules(self) -> Rules:
        self._consulted = True
        return self._rules

    def attach(self, change: Callable[[Rules], dict[str, Any]]) -> None:
        self._rules = dataclasses.replace(self._rules, **change(self._rules))
        if self._consulted:
            # JAX has cached derivatives and compiled programs that were made with the old rules.
            self._consulted = False
            jax.clear_caches()
