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
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxsplice._build.cache import folder as cache_folder
from jaxsplice._build.cache.folder import RECORD
from jaxsplice._build.cache.stamps import Stamp, digest_file, stamp
from jaxsplice._errors import BuildError

_LAYOUT = 3
_QUIET_SECONDS = 2.0


@dataclass(frozen=True)
class Read:
    """The files that a build step depended on."""

    files: Sequence[str] = ()  # Changing, adding or removing any of these repeats the step.
    own: Sequence[str] = ()  # Those among them that the user wrote.
    marked: bool = False  # Whether the user's code mentions JS_KERNEL.


Make = Callable[[Path], Read]
"""A build step. It writes the given file, which is in a folder of its own."""


@dataclass(frozen=True)
class Product:
    """The file that a step made, and what `Read` said of its inputs."""

    path: Path
    digest: str
    own: tuple[str, ...]  # A digest of each file that the user wrote.
    own_paths: tuple[str, ...]  # Where those files are.
    marked: bool


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=os.fspath).encode()).hexdigest()[:32]


def cached(recipe: object, suffix: str, activity: str, make: Make) -> Product:
    """The product of `make`, which runs only if the cache has none that is up to date.

    Args:
        recipe: All that decides the product besides the files read, as JSON can write it.
        suffix: That of the product's file.
        activity: What `make` does, as in "compiling softplus".
        make: The step. Only one process at a time runs it for one recipe.
    """
    name = "js-" + fingerprint(_LAYOUT, recipe)
    chosen = cache_folder.chosen_folder()
    if not cache_folder.secure_or_explain(chosen) and (product := _find(chosen / name)):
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
    if (
        _filled.is_set()
        and os.access(folder, os.W_OK)
        and not cache_folder.secure_or_explain(folder)
    ):
        _filled.clear()
        # File times lag the clock by up to a tick.
        cache_folder.shrink(folder, cache_folder.size_limit(), spare_after=started - 0.02)


_filled = threading.Event()  # Set when this process has added an entry since it last trimmed.


def activity_of(entry: Path) -> str:
    try:
        return str(json.loads((entry / RECORD).read_bytes())["activity"])
    except (OSError, ValueError, LookupError, TypeError):
        return "unfinished"


def _find(entry: Path) -> Product | None:
    try:
        record = json.loads((entry / RECORD).read_bytes())
        product = Product(
            entry / record["file"],
            record["digest"],
            tuple(record["own"]),
            tuple(record["own_paths"]),
            record["marked"],
        )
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
            read = make(output)
            files = dict.fromkeys(path for path in read.files if not path.startswith(work))
            stamps = {path: stamp(path, started) for path in files}
            digest = digest_file(output)
            # Where it is not known what a file held, the product has to stand for it.
            own = [stamps[path] for path in read.own if path in stamps]
            digests = tuple(each.digest if each.names_contents else digest for each in own)
            # dlopen knows a library by its path, so new contents need a new name.
            path = output.replace(entry / (digest[:16] + suffix))
            product = Product(path, digest, digests, tuple(each.path for each in own), read.marked)
            record = {
                "activity": activity,
                "file": product.path.name,
                "digest": digest,
                "own": product.own,
                "own_paths": product.own_paths,
                "marked": product.marked,
                "stamps": [(each.path, each.status, each.digest) for each in stamps.values()],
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
