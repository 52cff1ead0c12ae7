"""`js.sync`, and its like at exit and after a fork."""

import atexit
import ctypes
import os

from jaxsplice import _jax
from jaxsplice._kernels import cuda
from jaxsplice._state import lifetime, queue


def sync() -> None:
    """Waits for this thread's method calls and taps, and frees the objects that nothing can reach.

    If one of those calls failed, it raises that failure, once. Every object is usable afterwards.
    Call it before handing an object to another thread.

    Example:
        >>> seen = []
        >>> jax.jit(lambda x: js.tap(seen.append, x))(1.5)
        >>> js.sync()
        >>> print(seen[0])
        1.5
    """
    queue.require_top_level("js.sync")
    queue.wait()
    cuda.release_retired(queue.wait_for_all_threads)
    lifetime.sweep()
    queue.raise_failure()


@atexit.register
def _finish() -> None:
    queue.wait()
    lifetime.free_all()
    queue.raise_failure()


def _start_forked_child() -> None:
    # A forked child has none of XLA's threads to wait for, and the objects are its parent's.
    queue.abandon()
    lifetime.abandon()
    # Destroying a backend at exit would join those threads, and crash.
    for backend in _jax.started_backends():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


os.register_at_fork(after_in_child=_start_forked_child)
