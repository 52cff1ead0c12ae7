"""Owns the live objects, and frees those that nothing can reach.

A handle is an id in an array, and JAX copies arrays freely: `table = step(table)` drops the handle
that was made with the object. So a finalizer would free too early. Instead, once an object's first
array is gone, a sweep looks for its id wherever a copy could be.
"""

import contextlib
import functools
import os
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import jax
import numpy as np
from jax import Array

from jaxsplice import _runtime
from jaxsplice._errors import Error
from jaxsplice._jax import backends
from jaxsplice._jax.features import ORDER
from jaxsplice._lowering import closed_over
from jaxsplice._order import cuda, queue
from jaxsplice._resources.ids import ID_DTYPE, ID_SHAPE, Id
from jaxsplice._resources.reachability import unreachable

_MOST_ORPHANS = 64  # Sweep after this many, however long a sweep takes.


@dataclass(frozen=True)
class Instance:
    """An object outside JAX, as the runtime calls it."""

    address: int
    value: object = None  # The Python object, or the owner of an adopted one.
    destroy: Callable[[], object] | None = None
    keep: object = None  # Whatever else must live as long.
    gpu: jax.Device | None = None  # Where it lives, if its class is in `cuda=`.


@dataclass(eq=False)
class Record:
    """What one handle names."""

    id: Id
    type: str  # Its class and sizes.
    instances: dict[Id, Instance]
    # The NumPy arrays that hold the id.
    roots: dict[int, weakref.ref[np.ndarray]] = field(default_factory=dict)
    closed: bool = False
    # Whether its id may have been copied. An eager method call leaves no copy behind.
    escaped: bool = False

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


def add(identity: Id, kind: str, instances: Mapping[Id, Instance]) -> tuple[Record, np.ndarray]:
    """Registers a new object, and gives the array of its first handle."""
    ORDER.require()
    _watch_forks()
    record = _records[identity] = Record(identity, kind, dict(instances))
    for own, instance in instances.items():
        _runtime.add_object(own, kind, instance.address)
    if identity in instances:  # It is not from per_device.
        closed_over.own_ids.add(identity)
    # A NumPy array is on no device, and donation cannot delete it.
    leaf = np.array(identity, ID_DTYPE)
    leaf.flags.writeable = False
    record.hold(leaf)
    if identity in instances and (gpu := instances[identity].gpu):
        cuda.add(leaf, gpu)
    return record, leaf


def find(leaf: Array | np.ndarray) -> Record | None:
    """The record of a handle's leaf. Reading a JAX array waits for it."""
    if np.shape(leaf)[-1:] != ID_SHAPE or leaf.dtype != ID_DTYPE:
        return None
    if isinstance(leaf, Array) and not leaf.is_fully_addressable:
        leaf = leaf.addressable_data(0)
    return _records.get(tuple(np.array(leaf).flat[: ID_SHAPE[0]].tolist()))


def free(record: Record) -> None:
    """Destroys an object, once. Its queued calls must have ended."""
    if _records.pop(record.id, None) is None:
        return
    record.closed = True
    _orphans.pop(record.id, None)
    closed_over.own_ids.discard(record.id)
    record.roots.clear()
    cuda.remove(np.array(record.id, ID_DTYPE))
    instances, record.instances = record.instances, {}
    with contextlib.ExitStack() as stack:
        for identity, instance in instances.items():
            _runtime.remove_object(identity)
            if instance.destroy is not None:
                stack.callback(instance.destroy)


def free_all() -> list[Exception]:
    """At exit, once every queue is empty: frees the objects, newest first. Gives what failed."""
    failures = []
    for record in list(_records.values())[::-1]:
        try:
            free(record)
        except Exception as error:
            failures.append(error)
        try:
            queue.finish()  # Its close() may have written to an object that is still to be freed.
        except Exception as error:
            failures.append(error)
    return failures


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
        if _records:
            backends.release_transferred()
        if not _orphans:
            return
        with self.lock:
            start = time.monotonic()
            suspects = dict(_orphans)
            # Look first and wait second: work queued after the look uses an id that it saw.
            copied = {key: record.type for key, record in suspects.items() if record.escaped}
            for identity in copied.keys() - unreachable(copied, list(_records)) if copied else ():
                del suspects[identity]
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
