"""Keeps the product of any build step until its recipe, or a file that it read, changes.

An entry is a folder named by its recipe. It holds one product, and a record of the product's digest
and of the files read. The record is written last, and nothing is used without checking it.
"""

import contextlib
import hashlib
import json
import os
import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from jaxsplice._build import cache_folder
from jaxsplice._build.cache_folder import RECORD
from jaxsplice._build.stamps import Stamp, digest_file, stamp
from jaxsplice._errors import BuildError

_LAYOUT = 1
_QUIET_SECONDS = 2.0

Make = Callable[[Path], Iterable[str]]
"""Writes the given file, in a folder of its own, and returns the paths that it depended on."""


@dataclass(frozen=True)
class Product:
    path: Path
    digest: str


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=os.fspath).encode()).hexdigest()[:32]


def cached(recipe: object, suffix: str, activity: str, make: Make) -> Product:
    """`activity` says what `make` does, as in "compiling softplus"."""
    name = "js-" + fingerprint(_LAYOUT, recipe)
    chosen = cache_folder.chosen_folder()
    if not cache_folder.untrusted(chosen) and (product := _find(chosen / name)):
        return product
    entry = cache_folder.writable_folder() / name
    try:
        with _announced(activity), cache_folder.lock(entry):
            return _find(entry) or _fill(entry, suffix, activity, make)
    except OSError as error:
        raise BuildError(f"{activity} failed in the cache folder {entry.parent}: {error}") from None


def trim(started: float) -> None:
    """Applies the size limit, sparing whatever has been used since a build `started`."""
    folder = cache_folder.chosen_folder()
    if os.access(folder, os.W_OK) and not cache_folder.untrusted(folder) and _filled.is_set():
        _filled.clear()
        # File times lag the clock by up to a tick.
        cache_folder.shrink(folder, cache_folder.size_limit(), spare_after=started - 0.02)


_filled = threading.Event()


def activity_of(entry: Path) -> str:
    try:
        return str(json.loads((entry / RECORD).read_bytes())["activity"])
    except (OSError, ValueError, LookupError, TypeError):
        return "unfinished"


def _find(entry: Path) -> Product | None:
    try:
        record = json.loads((entry / RECORD).read_bytes())
        product = Product(entry / record["file"], record["digest"])
        if digest_file(product.path) != product.digest:
            return None
        if not all(Stamp(*fields).holds() for fields in record["stamps"]):
            return None
    except (OSError, ValueError, LookupError, TypeError):
        return None
    with contextlib.suppress(OSError):
        os.utime(entry)
    return product


def _fill(entry: Path, suffix: str, activity: str, make: Make) -> Product:
    shutil.rmtree(entry, ignore_errors=True)
    entry.mkdir(mode=0o700, exist_ok=True)
    try:
        # The compiler of a killed build may still be writing to its own folder.
        with tempfile.TemporaryDirectory(dir=entry, ignore_cleanup_errors=True) as work:
            started = time.time_ns()
            output = Path(work, "product" + suffix)
            read = dict.fromkeys(path for path in make(output) if not path.startswith(work))
            stamps = [stamp(path, started) for path in read]
            digest = digest_file(output)
            # dlopen knows a library by its path, so new contents need a new name.
            product = Product(output.replace(entry / (digest[:16] + suffix)), digest)
            record = {
                "activity": activity,
                "file": product.path.name,
                "digest": digest,
                "stamps": [(each.path, each.status, each.digest) for each in stamps],
            }
            Path(work, RECORD).write_text(json.dumps(record))
            Path(work, RECORD).replace(entry / RECORD)
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise
    _filled.set()
    return product


@contextlib.contextmanager
def _announced(activity: str) -> Iterator[None]:
    def announce() -> None:
        print(f"jaxsplice: {activity}; the result is cached", file=sys.stderr, flush=True)

    timer = threading.Timer(_QUIET_SECONDS, announce)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
