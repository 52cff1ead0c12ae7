"""A progress line on the terminal. It writes nothing to a file or a pipe."""

import contextlib
import sys
import threading
from collections.abc import Callable


class Progress:
    """Shows `advance`d bytes, plus those that `poll` reports for work done outside Python."""

    def __init__(self, label: str, total: int, poll: Callable[[], int] = lambda: 0) -> None:
        self._label, self._total, self._poll = label, max(total, 1), poll
        self._done = 0
        self._finished = threading.Event()
        self._thread: threading.Thread | None = None

    def advance(self, count: int) -> None:
        self._done += count

    def __enter__(self) -> "Progress":
        with contextlib.suppress(AttributeError, ValueError):  # There may be no open stderr.
            if sys.stderr.isatty():
                self._thread = threading.Thread(target=self._follow, daemon=True)
                self._thread.start()
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if self._thread:
            self._finished.set()
            self._thread.join()
            self._show(self._share() if failure else 1, end="\n")

    def _follow(self) -> None:
        self._show(0)
        while not self._finished.wait(0.1):
            self._show(self._share())

    def _share(self) -> float:
        return min((self._done + self._poll()) / self._total, 0.99)

    def _show(self, share: float, end: str = "") -> None:
        bar = "#" * int(20 * share)
        with contextlib.suppress(OSError):  # A closed terminal must not fail a save.
            print(f"\r{self._label} [{bar:<20}] {share:4.0%}", end=end, file=sys.stderr, flush=True)
