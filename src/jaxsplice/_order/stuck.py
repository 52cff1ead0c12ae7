"""Looks at what waiting threads have in hand, to explain a wait that will not end."""

import gc
import sys
import threading
import time
import types
from collections import deque
from collections.abc import Iterator

import jax

from jaxsplice._jax import backends, traces

_MOST_OBJECTS = 200_000
_THREAD_LIBRARIES = frozenset({"threading", "concurrent", "multiprocessing", "joblib"})
_WAITING = _THREAD_LIBRARIES | {"jax", "jaxlib", "numpy"}  # A wait is placed in their caller.
_SAMPLE_SECONDS, _IDLE_SHARE = 0.2, 0.1

_told_of_workers = set[str]()  # Titles. A wait for other processes looks the same, and may recur.


def report_if_stuck(title: str, thread: int) -> bool:
    """Whether an idle host call seems to wait for its own program. If so, it says how."""
    frame = sys._current_frames().get(thread)
    if frame is None:
        return False
    if has_unready_array(thread):
        cause = (
            "it can reach a JAX array that is not computed yet. If it is reading that array, it"
            " waits for the very program that is running it, and will wait for ever. Pass the array"
            " to it as a value, instead of closing over it"
        )
    elif title not in _told_of_workers and _waits_for_threads(frame) and _jax_worker_idles(thread):
        _told_of_workers.add(title)
        cause = (
            "another thread seems to be waiting in JAX code. If that thread works for this call, it"
            " waits for the very program that is running the call, and will wait for ever. Use"
            " calls_jax=True or js.pure_callback, read device = jax.config.jax_default_device in"
            " the function, and run each worker's JAX code under `with jax.default_device(device)`"
        )
    else:
        return False
    place = next((each for each in _stack(frame) if _package(each) not in _WAITING), frame)
    print(
        f"jaxsplice: {title} has been waiting for several seconds, at {place.f_code.co_filename}:"
        f"{place.f_lineno}, and {cause}",
        file=sys.stderr,
        flush=True,
    )
    return True


def has_unready_array(thread: int) -> bool:
    """Whether the thread's code can reach a JAX array that is not computed."""
    return any(map(_is_unready, _in_hand(sys._current_frames().get(thread))))


def _is_unready(value: object) -> bool:
    return traces.is_concrete(value) and backends.is_pending(value)


def _waits_for_threads(frame: types.FrameType) -> bool:
    """A wait of our own, as for room in the queue of taps, does not count."""
    caller = next((each for each in _stack(frame) if not _is_thread_library(each)), None)
    return caller is not None and caller is not frame and _package(caller) != "jaxsplice"


def _jax_worker_idles(caller: int) -> bool:
    """Whether the process is idle, while some other thread is in JAX or has its work in hand."""
    before = time.process_time()
    time.sleep(_SAMPLE_SECONDS)
    if time.process_time() - before > _IDLE_SHARE * _SAMPLE_SECONDS:
        return False
    frames, jitted = sys._current_frames(), type(jax.jit(abs))
    others = {each.ident for each in threading.enumerate()}
    others -= {caller, threading.get_ident(), threading.main_thread().ident}
    return any(
        _package(frame) == "jax"
        or any(isinstance(value, jitted) or _is_unready(value) for value in _in_hand(frame))
        for thread, frame in frames.items()
        if thread in others
    )


def _stack(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def _package(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_thread_library(frame: types.FrameType) -> bool:
    return _package(frame) in _THREAD_LIBRARIES


def _in_hand(innermost: types.FrameType | None) -> Iterator[object]:
    """Searches outwards from the variables, globals and attributes that a thread's code names."""
    pending, seen, names = deque[object](), set[int](), set[str]()
    for frame in _stack(innermost):
        pending += frame.f_locals.values()
        pending += (frame.f_globals.get(name) for name in frame.f_code.co_names)
        names.update(frame.f_code.co_names)
    while pending and len(seen) < _MOST_OBJECTS:
        value = pending.popleft()
        if id(value) in seen or isinstance(value, types.FunctionType):
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, types.ModuleType | type):
            pending += map(vars(value).get, names)
        elif not traces.is_concrete(value):
            pending += gc.get_referents(value)
