"""The tables of one call, sorted into groups that a single method can serve.

A `Table` is the case of one table, and a `Collection` that of several.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jaxsplice as js
from jaxsplice.embedding._direct import Direct
from jaxsplice.embedding._feature import Feature
from jaxsplice.embedding._group import Rate, Step
from jaxsplice.embedding._options import floats
from jaxsplice.embedding._routed import Routed, norm_of
from jaxsplice.embedding._shards import Shards, Split, Unsharded
from jaxsplice.embedding._types import FloatsLike

Group = Direct | Routed
# Up to here a step of many features is faster if C++ widens 32-bit ids, and beyond it if XLA does.
_FEW_IDS = 1024


def group(tables: Sequence[Shards]) -> Group:
    """Of tables that are all unsharded, or all sharded alike."""
    split = tuple(table for table in tables if isinstance(table, Split))
    return Routed(split) if split else Direct(tuple(t for t in tables if isinstance(t, Unsharded)))


@dataclasses.dataclass(frozen=True)
class Member:
    """A group, and the places of its tables among those of the call."""

    group: Group
    places: list[int]

    def adopt(self, features: Sequence[Feature]) -> list[Feature]:
        """Some features of its tables, as the group takes them."""
        few = len(features) == 1 or all(each.length <= _FEW_IDS for each in features)
        narrow = few and isinstance(self.group, Direct)
        return [
            dataclasses.replace(
                each, narrow=each.narrow if narrow else None, table=self.places.index(each.table)
            )
            for each in features
        ]


def groups(tables: Sequence[Shards]) -> list[Member]:
    places: dict[object, list[int]] = {}
    for place, table in enumerate(tables):
        kind = (table.mesh, table.axis) if isinstance(table, Split) else None
        places.setdefault(kind, []).append(place)
    return [Member(group([tables[place] for place in own]), own) for own in places.values()]


def rate(caller: str, learning_rate: FloatsLike | None) -> Rate:
    if learning_rate is None:
        return Rate()
    return Rate(floats(caller, "learning_rate", learning_rate, ()), np.True_)


def step(
    caller: str,
    tables: Sequence[Shards],
    learning_rate: FloatsLike | None,
    scale: FloatsLike,
    skip: FloatsLike,
) -> None:
    flag = skip if isinstance(skip, jax.Array) else np.asarray(skip)
    if flag.dtype != bool or flag.shape:
        raise js.SignatureError(
            f"{caller}: 'skip' must be one bool, as in skip=~jnp.isfinite(norm), but is "
            f"{flag.dtype} with shape {flag.shape}"
        )
    asked = Step(rate(caller, learning_rate), floats(caller, "scale", scale, ()), flag)
    members = groups(tables)
    for member in members[1:]:  # No group steps unless the later ones can.
        member.group.prepare_step(asked)
    for member in members:
        member.group.step(asked)


def zero_grad(tables: Sequence[Shards]) -> None:
    for member in groups(tables):
        member.group.zero_grad()


def gradient_norm(tables: Sequence[Shards]) -> jax.Array:
    norms = [member.group.gradient_norm() for member in groups(tables)]
    return norms[0] if len(norms) == 1 else norm_of(jnp.stack(norms))
