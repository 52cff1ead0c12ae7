"""What the runtime's watchdog thread asks of Python, about host calls that go on for long."""

import gc
import sys
import threading
import time
import types
from collections import deque

import jax

from jaxsplice import _runtime
from jaxsplice._jax import backends, dispatch, traces
from jaxsplice._order import queue
from jaxsplice._order.barrier import barrier

_BARRIER_SECONDS = 0.1  # An empty program that takes longer is behind other work.
_MOST_OBJECTS = 200_000


def only_main_thread_is_busy() -> bool:
    """Whether every running program is the main thread's, so that Ctrl-C may stop it.

    XLA does not tell a call which thread started its program. So while another thread has work of
    its own, nothing is stopped, and the question is asked again later.
    """
    main, queues = threading.main_thread(), queue.all_queues()
    busy = {each.thread for each in queues if not all(d.is_ready() for d in each.running.copy())}
    if busy - {main}:
        return False
    if jax.default_backend() != "cpu":
        return True
    # Programs with only pure ops are in no queue, but a CPU device keeps each thread's in order.
    unsure = set(threading.enumerate()) - busy
    marks = {thread: _marks_behind(thread) for thread in unsure}
    time.sleep(_BARRIER_SECONDS)
    busy |= {thread for thread, own in marks.items() if not all(each.is_ready() for each in own)}
    return busy == {main}


def _marks_behind(thread: threading.Thread) -> list[dispatch.Mark]:
    marks = []
    for block in dispatch.as_thread(thread):
        with block:
            marks += [barrier((device,)) for device in jax.local_devices()]
    return marks


def report_if_stuck(title: str, thread: int) -> bool:
    """Whether an idle host call has in hand a JAX array that is not computed. If so, it says it."""
    frame = sys._current_frames().get(thread)
    if frame is None or not _has_unready_array(frame):
        return False
    print(
        f"jaxsplice: {title} has been waiting for several seconds, at {frame.f_code.co_filename}:"
        f"{frame.f_lineno}, and it can reach a JAX array that is not computed yet. If it is reading"
        " that array, it waits for the very program that is running it, and will wait for ever."
        " Pass the array to it as a value, instead of closing over it",
        file=sys.stderr,
        flush=True,
    )
    return True


def _has_unready_array(frame: types.FrameType | None) -> bool:
    """Searches outwards from the variables, globals and attributes that the thread's code names."""
    pending, seen, names = deque[object](), set[int](), set[str]()
    while frame is not None:
        pending += frame.f_locals.values()
        pending += (frame.f_globals.get(name) for name in frame.f_code.co_names)
        names.update(frame.f_code.co_names)
        frame = frame.f_back
    while pending and len(seen) < _MOST_OBJECTS:
        value = pending.popleft()
        if id(value) in seen or isinstance(value, types.FunctionType):
            continue
        seen.add(id(value))
        if isinstance(value, types.ModuleType | type):
            pending += map(vars(value).get, names)
        elif not traces.is_concrete(value):
            pending += gc.get_referents(value)
        elif backends.is_pending(value):
            return True
    return False


_runtime.set_watchdog(may_stop=only_main_thread_is_busy, report_if_stuck=report_if_stuck)
