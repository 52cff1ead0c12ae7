"""Remembers the files that a build read, and tells whether they are still the same."""

import hashlib
import os
import time
from dataclasses import dataclass

# File clocks tick coarsely, so a file changed this lately could change again with the same times.
_SETTLED_NS = 2_000_000_000
# Past this size, such as for cuDNN, a file's times stand in for its contents.
_HASHED_BYTES = 64 << 20

UNKNOWN = ""
"""Stands for a file that was read but cannot be found again. Its stamp never holds."""


def digest_file(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@dataclass(frozen=True)
class Stamp:
    """The state in which a build found one file."""

    path: str
    status: str  # Empty if it cannot be trusted.
    digest: str  # Empty if there was no such file.

    @property
    def names_contents(self) -> bool:
        """Whether `digest` is a hash of what the build read."""
        return len(self.digest) == 64 and self.digest.isalnum()

    def holds(self) -> bool:
        try:
            status = os.stat(self.path)
            return _describe(status) == self.status or _digest(self.path, status) == self.digest
        except OSError:
            return not self.digest


def stamp(path: str, read_after_ns: int) -> Stamp:
    """A stamp for a file that was read, or found missing, at some time after `read_after_ns`."""
    if path == UNKNOWN:
        return Stamp(path, "", "unknown")
    try:
        digest = _digest(path, os.stat(path))
        status = os.stat(path)
    except OSError:
        return Stamp(path, "", "")
    now = time.time_ns()
    if read_after_ns < status.st_ctime_ns <= now:
        return Stamp(path, "", "edited during the build")
    return Stamp(path, _describe(status) if status.st_ctime_ns < now - _SETTLED_NS else "", digest)


def _describe(status: os.stat_result) -> str:
    # Unlike the modification time, the change time cannot be set back.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"


def _digest(path: str, status: os.stat_result) -> str:
    if status.st_size > _HASHED_BYTES or os.path.isdir(path):
        return _describe(status)
    return digest_file(path)
