"""How a key's first row is drawn."""

import dataclasses
import math

from jaxsplice.embedding._options import FLOAT32_MAX, set_real


@dataclasses.dataclass(frozen=True)
class Zeros:
    """Rows start at zero.

    Example:
        >>> js.embedding.Table(2, initializer=js.embedding.Zeros()).lookup(7)
        Array([0., 0.], dtype=float32)
    """

    def _statics(self) -> dict[str, float]:
        return {"initializer": 0, "offset": 0.0, "scale": 0.0}


@dataclasses.dataclass(frozen=True)
class Normal:
    """Rows start normally distributed about zero.

    Example:
        >>> table = js.embedding.Table(1000, initializer=js.embedding.Normal(2.0))
        >>> round(float(table.lookup(7).std()))
        2
    """

    stddev: float = 0.01

    def __post_init__(self) -> None:
        set_real(self, "stddev")

    def _statics(self) -> dict[str, float]:
        return {"initializer": 1, "offset": 0.0, "scale": self.stddev}


@dataclasses.dataclass(frozen=True, init=False)
class Uniform:
    """Rows start uniform between `low` and `high`. `Uniform(a)` is `Uniform(-a, a)`.

    Example:
        >>> js.embedding.Uniform(0.1)
        Uniform(low=-0.1, high=0.1)
    """

    low: float
    high: float

    def __init__(self, low: float = 0.05, high: float | None = None) -> None:
        object.__setattr__(self, "low", low)
        set_real(self, "low", -math.inf)
        if high is None:
            high = abs(self.low)
            object.__setattr__(self, "low", -high)
        object.__setattr__(self, "high", high)
        set_real(self, "high", self.low, self.low + FLOAT32_MAX)

    def _statics(self) -> dict[str, float]:
        return {"initializer": 2, "offset": self.low, "scale": self.high - self.low}


Initializer = Zeros | Normal | Uniform
