"""Everything that defines a table apart from its contents and its sharding."""

import dataclasses
import json
import typing
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jaxsplice.embedding._initializers import Initializer
from jaxsplice.embedding._optimizers import Optimizer
from jaxsplice.embedding._options import OptionError, choice, integer

MAX_DIM = 2**20
MAX_KEYS = 2**48

# For each setting that is an object, the classes that it may have, by their names in JSON.
_KINDS = {
    name: {kind.__name__: kind for kind in typing.get_args(union)}
    for name, union in (("optimizer", Optimizer), ("initializer", Initializer))
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The options of `Table`, checked and made plain Python values."""

    dim: int
    optimizer: Optimizer
    initializer: Initializer
    seed: int
    key_dtype: str
    capacity: int | None
    eviction: str
    admit_after: int

    def __post_init__(self) -> None:
        for name, kinds in _KINDS.items():
            if type(value := getattr(self, name)) not in kinds.values():
                names = ", ".join(f"embedding.{kind}(...)" for kind in kinds)
                raise OptionError(f"Table: '{name}' must be one of {names}, not {value!r}")
        checked = {
            "dim": integer("Table", "dim", self.dim, 1, MAX_DIM),
            "seed": integer("Table", "seed", self.seed, -(2**63), 2**64 - 1),
            "key_dtype": choice("Table", "key_dtype", _name(self.key_dtype), ("int64", "int32")),
            "eviction": choice("Table", "eviction", self.eviction, ("lru", "lfu")),
            "admit_after": integer("Table", "admit_after", self.admit_after, 1, 2**30),
        }
        if self.capacity is not None:
            checked["capacity"] = integer("Table", "capacity", self.capacity, 1, MAX_KEYS)
        for name, value in checked.items():
            object.__setattr__(self, name, value)

    @property
    def state_dim(self) -> int:
        """How many floats of optimizer state a row has."""
        return int(self.optimizer._statics(self.dim)["state_dim"])

    def statics(self) -> dict[str, float | str]:
        """The arguments of the C++ constructor."""
        return {
            "dim": self.dim,
            **self.optimizer._statics(self.dim),
            **self.initializer._statics(),
            "seed": (self.seed + 2**63) % 2**64 - 2**63,
            "capacity": self.capacity or 0,
            "by_frequency": self.eviction == "lfu",
            "admit_after": self.admit_after,
            "settings": json.dumps(self.to_json()),
        }

    def to_json(self) -> dict[str, object]:
        fields = dataclasses.asdict(self)
        for name in _KINDS:
            fields[name] = {"name": type(getattr(self, name)).__name__, **fields[name]}
        return fields

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Settings":
        """The inverse of `to_json`. Other fields raise KeyError, TypeError or ValueError."""
        parts = {}
        for name, kinds in _KINDS.items():
            options = dict(fields[name])
            parts[name] = kinds[options.pop("name")](**options)
        settings = cls(**{**fields, **parts})
        if settings.to_json() != fields:  # A default must not stand in for a lost value.
            raise ValueError("some settings are missing")
        return settings


def _name(dtype: DTypeLike | None) -> object:
    """A dtype's name. What is not a dtype is returned as it is, for the error to show."""
    try:
        return dtype if dtype is None else np.dtype(dtype).name
    except (TypeError, ValueError, SyntaxError):
        return dtype
