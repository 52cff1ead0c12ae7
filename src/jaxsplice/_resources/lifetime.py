"""Owns the live objects, and frees those that nothing can reach.

A handle is an id in an array, and JAX copies arrays freely: `table = step(table)` drops the handle
that was made with the object. So a finalizer would free too early. Instead, once an object's first
array is gone, a sweep looks for its id in JAX's live arrays and in compiled programs.
"""

import contextlib
import functools
import os
import struct
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from jaxsplice import _runtime
from jaxsplice._errors import Error
from jaxsplice._jax import backends, mlir, traces
from jaxsplice._jax.features import ORDER
from jaxsplice._order import queue

T = TypeVar("T")

Id = tuple[int, ...]
ID_SHAPE, ID_DTYPE = (4,), np.dtype(np.uint32)

_MOST_ORPHANS = 64  # Sweep after this many, however long a sweep takes.
_LARGEST_STACK = 1 << 16  # A scan stacks handles. Larger arrays of their type are just data.


@dataclass(frozen=True)
class Instance:
    """An object outside JAX, as the runtime calls it."""

    address: int
    value: object = None  # The Python object, or the owner of an adopted one.
    destroy: Callable[[], object] | None = None
    keep: object = None  # Whatever else must live as long.


@dataclass(eq=False)
class Record:
    """What one handle names."""

    id: Id
    instances: dict[Id, Instance]
    # The NumPy arrays that hold the id.
    roots: dict[int, weakref.ref[np.ndarray]] = field(default_factory=dict)
    closed: bool = False

    def hold(self, leaf: np.ndarray) -> None:
        """Keeps the object for as long as `leaf` lives."""

        def dropped(_: object, key: int = id(leaf)) -> None:
            self.roots.pop(key, None)
            if not self.roots and not self.closed:
                _orphans[self.id] = self

        if id(leaf) not in self.roots:
            self.roots[id(leaf)] = weakref.ref(leaf, dropped)


_records: dict[Id, Record] = {}
_orphans: dict[Id, Record] = {}  # Those with no NumPy array left. JAX may still have their ids.
_inherited: list[Record] = []  # A parent's objects, kept so that no finalizer of theirs runs.
_forked = False
_programs: weakref.WeakSet["Constants"] = weakref.WeakSet()
returned_handles: weakref.WeakSet[Any] = weakref.WeakSet()  # Handles whose array is JAX's.


def new_id() -> Id:
    return struct.unpack("4I", os.urandom(16))


def add(identity: Id, kind: str, instances: Mapping[Id, Instance]) -> tuple[Record, np.ndarray]:
    """Registers a new object, and gives the array of its first handle."""
    ORDER.require()
    _watch_forks()
    record = _records[identity] = Record(identity, dict(instances))
    for own, instance in instances.items():
        _runtime.add_object(own, kind, instance.address)
    # A NumPy array is on no device, and donation cannot delete it.
    leaf = np.array(identity, ID_DTYPE)
    leaf.flags.writeable = False
    record.hold(leaf)
    return record, leaf


def find(leaf: Array | np.ndarray) -> Record | None:
    return next((_records.get(identity) for identity in _ids_in(leaf)), None)


def free(record: Record) -> None:
    """Destroys an object, once. Its queued calls must have ended."""
    if _records.pop(record.id, None) is None:
        return
    record.closed = True
    _orphans.pop(record.id, None)
    record.roots.clear()
    instances, record.instances = record.instances, {}
    with contextlib.ExitStack() as stack:
        for identity, instance in instances.items():
            _runtime.remove_object(identity)
            if instance.destroy is not None:
                stack.callback(instance.destroy)


def free_all() -> None:
    if _records:
        queue.wait_for_all_threads()
        _free_quietly(list(_records.values())[::-1])


@functools.cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_abandon)


def _abandon() -> None:
    """In a forked child: closes the parent's objects without destroying them."""
    global _forked
    _forked = True
    for record in _records.values():
        record.closed = True
    _inherited.extend(_records.values())
    _records.clear()
    _orphans.clear()


def refuse_if_forked(title: str) -> None:
    if _forked:
        raise Error(
            f"{title}: this process was forked from one that had made resources, so it lacks the"
            " threads that JAX needs. Start it with multiprocessing.get_context('spawn')"
        )


def _free_quietly(records: list[Record]) -> None:
    failures = []
    for record in records:
        try:
            free(record)
        except Exception as error:
            failures.append(error)
    for failure in failures:
        warnings.warn(f"freeing a resource failed: {failure!r}", RuntimeWarning, stacklevel=3)


class _Sweeper:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.survivors = 0
        self.next_time = 0.0

    def sweep(self) -> None:
        """Frees every object that nothing can reach."""
        if not _orphans:
            return
        with self.lock:
            start = time.monotonic()
            suspects = dict(_orphans)
            # Look first and wait second: work queued after the look uses an id that it saw.
            for identity in _reachable(suspects):
                suspects.pop(identity, None)
            if suspects:
                queue.wait_for_all_threads()
            self.next_time = time.monotonic() + 20 * (time.monotonic() - start)
            _free_quietly([record for record in suspects.values() if not record.roots])
            self.survivors = len(_orphans)

    def sweep_if_due(self) -> None:
        """Sweeps as often as a twentieth of the time allows, so that large objects go promptly."""
        overdue = len(_orphans) - self.survivors >= max(_MOST_ORPHANS, self.survivors)
        if overdue or time.monotonic() >= self.next_time:
            self.sweep()


_sweeper = _Sweeper()
sweep, sweep_if_due = _sweeper.sweep, _sweeper.sweep_if_due


def _reachable(suspects: Mapping[Id, Record]) -> list[Id]:
    found = [identity for program in _snapshot(_programs) for identity in program.ids()]
    handles = _snapshot(returned_handles)
    arrays = [array for array in backends.live_arrays() if _could_hold_ids(array)]
    for array in arrays:
        with contextlib.suppress(Exception):  # Its computation failed, or it was just donated.
            found += _ids_in(array)
    # While another thread's call is donating a handle, its id is in no array at all.
    if threading.active_count() > 1:
        arrays += [handle._leaf for handle in handles]
        if any(array.is_deleted() for array in arrays):
            return list(suspects)
    return found


def _snapshot(items: weakref.WeakSet[T]) -> list[T]:
    while True:
        with contextlib.suppress(RuntimeError):  # Another thread added one.
            return list(items)


def _could_hold_ids(array: Array | np.ndarray) -> bool:
    if array.dtype != ID_DTYPE or array.size > _LARGEST_STACK:
        return False
    # Among the residuals of a shard_map, each device's copy of a handle is one shard.
    shape = array.sharding.shard_shape(array.shape) if traces.is_concrete(array) else array.shape
    return shape[-1:] == ID_SHAPE


def _ids_in(array: Array | np.ndarray) -> Iterator[Id]:
    if not _could_hold_ids(array):
        return iter(())
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        array = array.addressable_data(0)
    return map(tuple, np.array(array).reshape(-1, *ID_SHAPE).tolist())


class Constants:
    """The ids that one program has closed over. It lives as long as that program."""

    def __init__(self, module: ir.Module) -> None:
        self._module: ir.Module | None = module
        self._ids: list[Id] = []

    @classmethod
    def watch(cls, context: mlir.Context) -> None:
        if not any(isinstance(kept, cls) for kept in context.kept_alive):
            constants = cls(context.module)
            context.keep_alive(constants)
            _programs.add(constants)

    def ids(self) -> list[Id]:
        # While the program is being lowered, its jaxpr holds the arrays themselves.
        if self._module is not None and _is_complete(self._module):
            self._ids, self._module = list(_constant_ids(self._module)), None
        return self._ids


def _is_complete(module: ir.Module) -> bool:
    """Whether the program's main function has been emitted up to its return."""
    functions = (each for each in module.body if isinstance(each, func.FuncOp))
    main = next(each for each in functions if each.name.value == "main")
    return any(isinstance(each, func.ReturnOp) for each in main.entry_block)


def _constant_ids(module: ir.Module) -> Iterator[Id]:
    values = []

    def visit(operation: ir.Operation) -> ir.WalkResult:
        # The type is checked first, because Python cannot read a complex constant.
        if (
            operation.name == "stablehlo.constant"
            and str(operation.result.type) == "tensor<4xui32>"
        ):
            values.append(operation.attributes["value"])
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    for value in values:
        yield from _ids_in(np.array(ir.DenseElementsAttr(value)))
