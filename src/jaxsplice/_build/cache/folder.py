"""Where the cache is, who may use it, and how large it may grow."""

import atexit
import contextlib
import functools
import os
import re
import shutil
import stat
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from jaxsplice._errors import BuildError

if TYPE_CHECKING:
    import filelock

RECORD = "record.json"
_DEFAULT_LIMIT = "1G"
# The folder may hold a user's other files. Only names of this form are ever removed.
_ENTRY = re.compile(r"js-[0-9a-f]{32}")


def chosen_folder() -> Path:
    if chosen := os.environ.get("JAXSPLICE_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return platformdirs.user_cache_path("jaxsplice")


def secure_or_explain(folder: Path) -> str | None:
    """Makes sure that only this user can put code in the folder, or says why that cannot be.

    A folder of the user's that others can write is closed to them, with a warning.
    """
    try:
        status = folder.stat()
    except OSError:
        return None  # It holds nothing that could be loaded.
    if status.st_uid not in (os.geteuid(), 0):
        return "belongs to another user"
    if not status.st_mode & 0o022:
        return None
    if status.st_uid != os.geteuid() or status.st_mode & stat.S_ISVTX:
        return "is shared with other users"
    mode = stat.S_IMODE(status.st_mode)
    try:
        folder.chmod(mode & 0o700)
    except OSError:
        return "is shared with other users"
    warnings.warn(
        f"other users could write to the jaxsplice cache folder {folder}, from which code is"
        f" loaded, so its mode was changed from {mode:o} to {mode & 0o700:o}. If they may have put"
        " files there, run: jaxsplice cache clear",
        RuntimeWarning,
        stacklevel=2,
    )
    return None


def writable_folder() -> Path:
    """The chosen folder or, with a warning, a private one that lasts as long as this process."""
    folder = chosen_folder()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Root could write there anyway, but the mode says what was meant.
        writable = folder.stat().st_mode & stat.S_IWUSR
        problem = secure_or_explain(folder) if writable else "is read-only"
        if problem is None:
            with tempfile.TemporaryFile(dir=folder):
                return folder
    except OSError as error:
        problem = f"is read-only or cannot be made ({error.strerror})"
    return _fallback(folder, problem)


@functools.cache
def _fallback(folder: Path, problem: str) -> Path:
    warnings.warn(
        f"the jaxsplice cache folder {folder} {problem}, so builds go to a temporary folder and"
        " are not kept. Set JAXSPLICE_CACHE_DIR to a folder of your own",
        RuntimeWarning,
        stacklevel=2,
    )
    temporary, owner = tempfile.mkdtemp(prefix="jaxsplice-"), os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(temporary, ignore_errors=True))
    return Path(temporary)


def size_limit() -> int:
    text = os.environ.get("JAXSPLICE_CACHE_SIZE") or _DEFAULT_LIMIT
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *([KMGT]?)(?:I?B)?", text.strip().upper())
    if match is None:
        raise BuildError(f"JAXSPLICE_CACHE_SIZE is {text!r}; write a size such as 500M or 2G")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def lock(entry: Path) -> "filelock.BaseFileLock":
    """The lock that is held while an entry is written or removed.

    The system releases it when its holder dies. Entries share 256 lock files, so none pile up.
    """
    import filelock  # Slow to import, and a warm load needs no lock.

    locks = entry.parent / "js-locks"
    locks.mkdir(mode=0o700, exist_ok=True)
    return filelock.FileLock(locks / entry.name[-2:], mode=0o600)


@dataclass(frozen=True)
class Usage:
    """An entry's size in bytes, and when a build last used it."""

    entry: Path
    size: int
    last_used: float


def usage(folder: Path) -> Iterator[Usage]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            if _ENTRY.fullmatch(entry.name):
                with contextlib.suppress(OSError), os.scandir(entry) as files:
                    size = sum(file.stat().st_size for file in files)
                    yield Usage(Path(entry), size, entry.stat().st_mtime)


def shrink(folder: Path, limit: int, *, spare_after: float = float("inf")) -> int:
    """Removes the least lately used entries until the rest fit, and returns how many went."""
    entries = sorted(usage(folder), key=lambda each: each.last_used)
    total, removed = sum(each.size for each in entries), 0
    for each in entries:
        if (limit and total <= limit) or each.last_used >= spare_after:
            break
        with contextlib.suppress(TimeoutError), lock(each.entry).acquire(blocking=False):
            shutil.rmtree(each.entry, ignore_errors=True)
            total, removed = total - each.size, removed + 1
    return removed
