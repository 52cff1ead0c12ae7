"""The thread that runs the taps of `wait=False`, in the order in which they fired.

XLA does not tell a call which thread started its program, so the whole process has one queue. A
failure is kept for the threads that had a program running when the tap fired, which is usually one.
"""

import threading
import traceback
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from jaxsplice._errors import Error
from jaxsplice._jax import traces
from jaxsplice._order import stuck

MOST_TAPS, MOST_BYTES = 256, 256 << 20
_MOST_FAILURES = 8  # Each holds its tap's values. Later ones are only counted.
_PATIENCE = 2.0  # Seconds for which a program waits for room, before it asks what holds the queue.
_JOB_BYTES = 1024  # About what a queued tap takes besides its values.

Threads = frozenset[threading.Thread]
"""Those of which one started the program that fired a tap. If there is none, it may be any."""


@dataclass(frozen=True)
class _Job:
    title: str
    function: Callable[..., object]
    values: tuple[np.ndarray, ...]
    size: int
    turn: int  # Counts up. A tap that is queued by another has the same as that one.
    origins: Threads


@dataclass
class _Failures:
    """Those of the taps that have the same origins."""

    listed: list[Exception] = field(default_factory=list)
    unlisted: int = 0

    def add(self, later: "_Failures") -> None:
        self.listed += later.listed
        self.unlisted += later.unlisted + len(self.listed[_MOST_FAILURES:])
        del self.listed[_MOST_FAILURES:]

    def to_raise(self) -> list[Exception]:
        if self.unlisted:
            self.listed[0].add_note(f"{self.unlisted} more taps failed, and are not listed")
        return self.listed


class _Worker:
    def __init__(self) -> None:
        self._changed = threading.Condition()  # Guards all the rest.
        self._jobs: deque[_Job] = deque()  # The first stays while it runs.
        self._bytes = self._turns = 0
        self._may_read_program = False  # Whether the running tap may be waiting for a program.
        self._failures: dict[Threads, _Failures] = {}
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        with self._changed:
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="jaxsplice taps", daemon=True)
                thread.start()
                self._thread = thread

    def submit(
        self,
        title: str,
        function: Callable[..., object],
        values: tuple[np.ndarray, ...],
        origins: Threads,
    ) -> None:
        size = sum(each.nbytes for each in values)
        with self._changed:
            if threading.current_thread() is self._thread:  # Nothing else would make room.
                turn, origins = self._jobs[0].turn, self._jobs[0].origins
            else:
                self._wait_for_room(size)
                turn = self._turns = self._turns + 1
            self._jobs.append(_Job(title, function, values, size, turn, origins))
            self._bytes += size
            self._changed.notify_all()

    def _wait_for_room(self, size: int) -> None:
        """A tap that reads this program's result cannot end first, so then only memory counts."""

        def has_room() -> bool:
            count, room = len(self._jobs), MOST_BYTES - self._bytes - size
            if self._may_read_program:
                return count * _JOB_BYTES <= room
            return count == 0 or (count < MOST_TAPS and room >= 0)

        reported = False
        while not self._changed.wait_for(has_room, _PATIENCE):
            assert self._thread is not None and self._thread.ident is not None
            if not self._may_read_program:
                self._may_read_program = stuck.has_unready_array(self._thread.ident)
            elif not reported:
                reported = stuck.report_if_stuck(self._jobs[0].title, self._thread.ident)

    def wait(self) -> None:
        with self._changed:
            goal = self._turns
            if threading.current_thread() is not self._thread:  # It would wait for itself.
                self._changed.wait_for(lambda: all(job.turn > goal for job in self._jobs))

    def finish(self, of_all_threads: bool) -> list[Exception]:
        if threading.current_thread() is self._thread:
            return []
        self.wait()
        with self._changed:
            taken = [each for each in self._failures if of_all_threads or _may_take(each)]
            return [failure for each in taken for failure in self._failures.pop(each).to_raise()]

    def _work(self) -> None:
        # JAX code here could wait for a program that is waiting for room in the queue.
        for swap, value in traces.host_guard():
            swap(value)
        while True:
            self._run_next()

    def _run_next(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._jobs)
            job = self._jobs[0]
        failure = _failure_of(job)
        with self._changed:
            if failure is not None:
                self._keep(job.origins, failure)
            self._bytes -= self._jobs.popleft().size
            self._may_read_program = False
            del job  # Whoever waits may next look for the handles that it held.
            self._changed.notify_all()

    def _keep(self, origins: Threads, failure: Exception) -> None:
        """Also merges the failures of threads that have ended, so that few are kept."""
        known, self._failures = [*self._failures.items(), (origins, _Failures([failure]))], {}
        for threads, failures in known:
            self._failures.setdefault(_alive(threads), _Failures()).add(failures)


def _alive(threads: Threads) -> Threads:
    return frozenset(each for each in threads if each.is_alive())


def _may_take(origins: Threads) -> bool:
    """Whether a failure is this thread's to raise. That of threads that have ended is anyone's."""
    return threading.current_thread() in origins or not _alive(origins)


def _failure_of(job: _Job) -> Exception | None:
    try:
        job.function(*job.values)
    except BaseException as error:
        failure = Error(f"{job.title}: {''.join(traceback.format_exception_only(error)).strip()}")
        failure.__cause__ = error
        return failure
    return None


_worker = _Worker()


def deferred(
    title: str, function: Callable[..., object], origins: Callable[[], Threads]
) -> Callable[..., object]:
    """A function of arrays that queues `function`, and waits only if the queue is full."""
    _worker.start()  # Now, because no thread can start while Python exits.

    def submit(*values: np.ndarray) -> None:
        _worker.submit(title, function, values, origins())

    return submit


def wait() -> None:
    """Waits for the taps that are queued now, and for those that they queue."""
    _worker.wait()


def finish(of_all_threads: bool = False) -> list[Exception]:
    """Waits likewise, and takes this thread's failures so far."""
    return _worker.finish(of_all_threads)


def forget() -> None:
    """In a forked child, which does not have the thread."""
    global _worker
    _worker = _Worker()
