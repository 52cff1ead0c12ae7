"""Keeps glibc from unmapping a large step's working memory after every call.

XLA allocates a program's temporaries as one block for each call. glibc learns to recycle a block
of up to 32 MiB, but maps a larger one afresh each time, and the page faults then cost twice as
much as a training step. A batch's rows and their gradients pass that size at 65,536 rows of 64.
"""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3
_GLIBC_RECYCLES = 2**25  # The largest block that glibc recycles untuned.
_THREAD_HEAP = 2**26  # A thread's heap. It is unmapped once empty, unless the padding is as large.
_MOST = 2**29  # The highest threshold that we set.
_threshold = _GLIBC_RECYCLES


def expect_rows(size: int) -> None:
    """Lets malloc recycle blocks of a few times `size` bytes, unless the user has tuned it."""
    global _threshold
    wanted = min(4 * size, _MOST)
    if wanted <= _threshold:
        return
    _threshold = wanted
    tuned = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_" in os.environ for name in ("MMAP_THRESHOLD", "TRIM_THRESHOLD", "TOP_PAD")
    )
    if tuned or platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    # Older versions of glibc refuse, and setting the others would then only do harm.
    if mallopt(_M_MMAP_THRESHOLD, wanted):
        mallopt(_M_TRIM_THRESHOLD, 2 * wanted)
        mallopt(_M_TOP_PAD, _THREAD_HEAP)
