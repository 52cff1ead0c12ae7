"""XLA's partitioner, which asks a custom call for the code of one device."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import jax
import numpy as np
from jax.extend.mlir import ir

from jaxsplice._jax.features import SHARDS

custom_call: Callable[..., ir.Operation] = SHARDS.find("jax._src.interpreters.mlir:custom_call")
"""Emits a custom call where there is no lowering context."""
new_ir_context: Callable[[], AbstractContextManager[object]] = SHARDS.find(
    "jax.interpreters.mlir:make_ir_context"
)
to_bytecode: Callable[[ir.Module], bytes] = SHARDS.find("jax.interpreters.mlir:module_to_bytecode")

_HloSharding = SHARDS.find("jax._src.lib:xla_client.HloSharding")
_MANUAL = SHARDS.find("jax._src.lib:xla_client.OpSharding.Type.MANUAL")
_REPLICATED = SHARDS.find("jax._src.lib:xla_client.OpSharding.Type.REPLICATED")
_register_partitioner = SHARDS.find("jax._src.lib:xla_client.register_custom_call_partitioner")
_for_each_plugin = SHARDS.find("jax._src.xla_bridge:register_plugin_callbacks")


class _XlaShape(Protocol):
    def is_tuple(self) -> bool: ...
    def tuple_shapes(self) -> Sequence["_XlaShape"]: ...
    def dimensions(self) -> tuple[int, ...]: ...
    def numpy_dtype(self) -> np.dtype: ...


class _XlaSharding(Protocol):
    def is_tiled(self) -> bool: ...
    def tuple_elements(self) -> Sequence["_XlaSharding"]: ...
    def tile_assignment_dimensions(self) -> Sequence[int]: ...
    def tile_assignment_devices(self) -> Sequence[int]: ...
    def subgroup_types(self) -> Sequence[object]: ...


Tiles = np.ndarray
"""A sharding, as device numbers. Its axes are the array's, then shard_map's, then the copies."""

Proposal = tuple[jax.ShapeDtypeStruct, Tiles]
"""An operand or a result, and how XLA would shard it."""

Partition = Callable[
    [bytes, Sequence[Proposal], Sequence[Proposal]], tuple[bytes, Sequence[Tiles], Sequence[Tiles]]
]
"""From a call's text, operands and results to one device's program, and the shardings it needs."""


def is_shardy() -> bool:
    """The older partitioner can be chosen only before 0.12, which ignores the setting."""
    return jax.__version_info__ >= (0, 12) or bool(jax.config.jax_use_shardy_partitioner)


def is_available() -> bool:
    """Whether sharding rules are read."""
    return is_shardy() and SHARDS.works_or_warns()


def register(target: str, partition: Partition) -> None:
    """Has XLA call `partition` for each custom call to `target`, as custom_partitioning does."""

    def adapted(
        operands: Sequence[_XlaShape],
        operand_shardings: Sequence[_XlaSharding],
        result: _XlaShape,
        result_sharding: _XlaSharding,
        text: bytes,
    ) -> tuple[bytes, list[_XlaSharding], _XlaSharding]:
        several = result.is_tuple()
        results = result.tuple_shapes() if several else [result]
        result_shardings = result_sharding.tuple_elements() if several else [result_sharding]
        program, takes, gives = partition(
            text,
            list(map(_proposal, operands, operand_shardings)),
            list(map(_proposal, results, result_shardings)),
        )
        given = list(map(_sharding, gives))
        whole = _HloSharding.tuple_sharding(result, given) if several else given[0]
        return program, list(map(_sharding, takes)), whole

    add = functools.partial(
        _register_partitioner,
        name=target,
        # Only the older partitioner calls these two.
        prop_user_sharding=lambda sharding, *_: sharding,
        infer_sharding_from_operands=lambda *_: _HloSharding.replicate(),
        partition=adapted,
    )
    with SHARDS.setting_up("a known way to register a partitioner"):
        add()
        _for_each_plugin(add)


def _proposal(shape: _XlaShape, sharding: _XlaSharding) -> Proposal:
    like = jax.ShapeDtypeStruct(shape.dimensions(), shape.numpy_dtype())
    return like, _tiles(sharding, like.ndim)


def _tiles(sharding: _XlaSharding, rank: int) -> Tiles:
    if not sharding.is_tiled():
        return np.zeros((1,) * (rank + 2), np.int64)
    shape = sharding.tile_assignment_dimensions()
    tiles = np.reshape(sharding.tile_assignment_devices(), shape)
    kinds = list(sharding.subgroup_types())
    if _MANUAL not in kinds:
        return tiles.reshape(*shape[:rank], 1, -1)
    tiles = np.moveaxis(tiles, rank + kinds.index(_MANUAL), rank)
    return tiles.reshape(*tiles.shape[: rank + 1], -1)


def _sharding(tiles: Tiles) -> _XlaSharding:
    if tiles.size == 1:
        return _HloSharding.replicate()
    tiles = np.ascontiguousarray(tiles, np.int64)
    return _HloSharding.subgroup_with_device_ordering(tiles, [_MANUAL, _REPLICATED])
