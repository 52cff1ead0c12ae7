"""Keeps each thread's ordered programs in order, and holds their failures until they are raised.

A token orders the calls within one program. Between programs there is one rule, whichever jit made
them: a program first waits for its thread's earlier ones, unless all are on the same device,
which runs the programs of one thread in order by itself.
"""

import threading
from collections import deque
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax import Array

from jaxsplice._errors import Error
from jaxsplice._jax import dispatch, traces
from jaxsplice._jax.features import TOP_LEVEL
from jaxsplice._kernels import causes
from jaxsplice._lowering.cuda import SPARES_HANDLES
from jaxsplice._order import background, cuda
from jaxsplice._order.barrier import Devices, barrier
from jaxsplice._order.borrowed import snapshot


def lane_of(devices: Devices) -> jax.Device | None:
    """The device that keeps these programs in order by itself, if there is one."""
    return devices[0] if len(devices) == 1 and devices[0].platform in ("cpu", "gpu") else None


class Queue:
    """The ordered programs that one thread has started. It outlives that thread.

    Only the thread itself changes it, until it has ended. Any may call `is_busy` and `drain`.
    """

    __slots__ = ("failures", "lane", "running", "starting", "thread")

    def __init__(self) -> None:
        self.thread = threading.current_thread()
        # The end of each program, oldest first.
        self.running: deque[dispatch.Mark] = deque()
        self.lane: jax.Device | None = None  # That of all of them.
        self.starting: object = None  # Stands for the function that is being called, if any.
        self.failures: list[Exception] = []

    def admit(self, lane: jax.Device | None) -> None:
        """Returns when a program may start on `lane`. Raises if an earlier one has failed."""
        running, waits = self.running, lane is None or lane is not self.lane
        while running and (waits or running[0].is_ready()):
            self._retire_oldest()
        if self.failures:
            self.raise_failure()

    def recover(self, error: BaseException, placements: Iterable[Devices]) -> None:
        """Accounts for a call that raised, and yet may have started its program, as on Ctrl-C."""
        causes.attach(error)
        self.lane = None
        self.running.extend(map(barrier, placements))

    def wait(self) -> None:
        """Waits for every program. Their failures are kept for `raise_failure`."""
        while self.running:
            self._retire_oldest()

    def wait_with_taps(self) -> None:
        """Also waits for every thread's taps of `wait=False`, and takes over its own failures."""
        self.wait()
        self.failures += background.finish()

    def is_busy(self) -> bool:
        """Whether a program may be running. One that stops `starting` is in `running` by then."""
        starts = getattr(self.starting, "seen", self.starting)  # js.jit's may have no such program.
        return bool(starts) or not all(x.is_ready() for x in self.running.copy())

    def drain(self) -> list[Exception]:
        """Waits for every program, and gives the failures. They stay for the queue's thread."""
        running, failures = self.running.copy(), self.failures.copy()
        for done in running:
            try:
                done.block_until_ready()
            except Exception as error:
                failures.append(error.with_traceback(None))
        return failures

    def raise_failure(self) -> None:
        """Raises the first failure, once, with any later ones as notes."""
        failures, self.failures = self.failures, []
        if failures:
            for later in failures[1:]:
                failures[0].add_note(f"Another call also failed: {later}")
            raise failures.pop(0)

    def _retire_oldest(self) -> None:
        try:
            self.running[0].block_until_ready()
        except Exception as error:
            causes.attach(error)
            # A traceback would keep the caller's variables, and so its resources, alive.
            self.failures.append(error.with_traceback(None))
        self.running.popleft()


_queues: list[Queue] = []
_lock = threading.RLock()  # For `_queues`, and for the queues of threads that have ended.


class _Current(threading.local):
    def __init__(self) -> None:
        self.queue = Queue()
        with _lock:
            _queues[:] = [*filter(_still_matters, _queues), self.queue]


def _still_matters(queue: Queue) -> bool:
    if queue.thread.is_alive():
        return True
    if all(done.is_ready() for done in queue.running):
        queue.wait()
    return bool(queue.running or queue.failures)


current = _Current()
"""`current.queue` is this thread's."""

causes.caller_will_claim = lambda: current.queue.starting is not None


def all_queues() -> list[Queue]:
    with _lock:
        return _queues.copy()


def possible_callers() -> background.Threads:
    """The threads of which one started the work that this code is part of, if that can be told."""
    if not _is_xlas(thread := threading.current_thread()):
        return frozenset([thread])
    # A host function that starts a program may itself be in a pure one, which is in no queue.
    busy = frozenset(each.thread for each in all_queues() if each.is_busy())
    return busy if traces.is_guarded() and not any(map(_is_xlas, busy)) else frozenset()


def _is_xlas(thread: threading.Thread) -> bool:
    """Whether Python did not start the thread. Its name could tell too, but users change that."""
    return isinstance(thread, threading._DummyThread)


def run_in_turn(
    devices: Devices, launch: dispatch.Launch, args: Sequence[object], kept: Iterable[object]
) -> Sequence[Array]:
    """Starts a program of plain `jax.jit`. `js.jit` takes the same steps, on its quicker path."""
    queue, lane = current.queue, lane_of(devices)
    args = [snapshot(each) if isinstance(each, np.ndarray) else each for each in args]
    if cuda.homes:
        cuda.before_program()
        if any(each is SPARES_HANDLES for each in kept):
            args = cuda.with_residents(args)
    queue.admit(lane)
    outer = queue.starting
    try:
        queue.starting = outer or launch
        results, done = launch(args)
        queue.lane = lane
        queue.running.append(done)
    except BaseException as error:
        queue.recover(error, [devices])
        raise
    finally:
        queue.starting = outer
    return results


def finish() -> None:
    """Waits for this thread's programs, and raises their first failure."""
    current.queue.admit(None)


def finish_with_taps() -> None:
    """The same, but it also waits for the taps that those programs did not wait for."""
    current.queue.wait_with_taps()
    current.queue.raise_failure()


def wait_for_all_threads() -> None:
    for queue in all_queues():
        queue.drain()


def finish_all() -> list[Exception]:
    """At exit: waits for every thread's programs, and takes the failures that were never raised."""
    failures = [failure for queue in all_queues() for failure in queue.drain()]
    # JAX waits for this thread's programs at exit too, and must not raise the same again.
    current.queue.wait()
    current.queue.failures.clear()
    return failures + background.finish(of_all_threads=True)


def forget_all() -> None:
    """In a forked child, which has none of XLA's threads to wait for, and no other of its own."""
    global _lock
    _lock = threading.RLock()
    _queues[:] = [Queue()]
    (current.queue,) = _queues
    background.forget()


def require_top_level(what: str, advice: str = "call it outside") -> None:
    if not traces.at_top_level():
        TOP_LEVEL.require()
        raise Error(
            f"{what} cannot be used under jit, grad, vmap or scan, where it would run once while"
            f" tracing, nor inside a host function; {advice}"
        )
