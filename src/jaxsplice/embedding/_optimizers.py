"""The optimizers that run inside a table. A step changes only the rows that have a gradient.

`weight_decay` is decoupled, as in `optax.adamw`: such a row also loses
`learning_rate * weight_decay` of itself, which the optimizer's state never sees.
"""

import dataclasses
import enum

from jaxsplice.embedding._options import set_real


class _Kind(enum.IntEnum):
    """The update rules, numbered as Optimizer::Kind in optimizer.h."""

    SGD = 0
    MOMENTUM = 1
    ADAGRAD = 2
    ROWWISE_ADAGRAD = 3
    ADAM = 4


def _statics(
    kind: _Kind, state_dim: int, options: "Optimizer", **numbers: float
) -> dict[str, float]:
    """The optimizer's arguments to the C++ constructor. Those not in `numbers` are zero."""
    unused = dict.fromkeys(("b1", "b2", "eps", "initial_state"), 0.0)
    common = {"learning_rate": options.learning_rate, "weight_decay": options.weight_decay}
    return {"optimizer": int(kind), "state_dim": state_dim} | common | unused | numbers


class _Options:
    """Shows an optimizer's fields, and its weight decay only if it has any."""

    def __repr__(self) -> str:
        shown = (f"{k}={v!r}" for k, v in vars(self).items() if v or k != "weight_decay")
        return f"{type(self).__name__}({', '.join(shown)})"


@dataclasses.dataclass(frozen=True, repr=False)
class SGD(_Options):
    """Gradient descent, as `optax.sgd`. With momentum, a row moves only when it has a gradient.

    Example:
        >>> table = js.embedding.Table(8, optimizer=js.embedding.SGD(0.1, momentum=0.9))
    """

    learning_rate: float
    momentum: float = 0.0
    weight_decay: float = dataclasses.field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        if self.momentum is None:  # Optax's spelling of no momentum.
            object.__setattr__(self, "momentum", 0.0)
        set_real(self, "learning_rate")
        set_real(self, "momentum", below=1)
        set_real(self, "weight_decay")

    def _statics(self, dim: int) -> dict[str, float]:
        if not self.momentum:
            return _statics(_Kind.SGD, 0, self)
        return _statics(_Kind.MOMENTUM, dim, self, b1=self.momentum)


@dataclasses.dataclass(frozen=True, repr=False)
class Adagrad(_Options):
    """Adagrad, as `optax.adagrad`: one sum of squared gradients for each weight.

    Example:
        >>> table = js.embedding.Table(8, optimizer=js.embedding.Adagrad(0.05))
    """

    learning_rate: float
    initial_accumulator_value: float = 0.1
    eps: float = 1e-7
    weight_decay: float = dataclasses.field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            set_real(self, field.name)

    def _statics(self, dim: int) -> dict[str, float]:
        start = self.initial_accumulator_value
        return _statics(_Kind.ADAGRAD, dim, self, eps=self.eps, initial_state=start)


@dataclasses.dataclass(frozen=True, repr=False)
class RowwiseAdagrad(Adagrad):
    """Adagrad with one number of state a row: the sum of the row's mean squared gradients.

    Example:
        >>> table = js.embedding.Table(8, optimizer=js.embedding.RowwiseAdagrad(0.05))
    """

    def _statics(self, dim: int) -> dict[str, float]:
        return super()._statics(dim) | {"optimizer": int(_Kind.ROWWISE_ADAGRAD), "state_dim": 1}


@dataclasses.dataclass(frozen=True, repr=False)
class Adam(_Options):
    """Lazy Adam: `optax.adam` on the rows that have a gradient, leaving other rows' moments alone.

    The bias correction uses the table's count of steps, as TensorFlow's `LazyAdam` does.

    Example:
        >>> table = js.embedding.Table(8, optimizer=js.embedding.Adam(1e-3))
    """

    learning_rate: float
    b1: float = 0.9
    b2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = dataclasses.field(default=0.0, kw_only=True)

    def __post_init__(self) -> None:
        set_real(self, "learning_rate")
        set_real(self, "b1", below=1)
        set_real(self, "b2", below=1)
        set_real(self, "eps")
        set_real(self, "weight_decay")

    def _statics(self, dim: int) -> dict[str, float]:
        moments = {"b1": self.b1, "b2": self.b2, "eps": self.eps}
        return _statics(_Kind.ADAM, 2 * dim, self, **moments)


Optimizer = SGD | Adagrad | RowwiseAdagrad | Adam
