"""Saving: new files beside the old ones, then one rename, then the old files go.

With several processes every step ends in an exchange, failed or not, so that all of them raise
together and none waits for ever.
"""

import contextlib
import dataclasses
import errno
import os
import secrets
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar, cast

import numpy as np

from jaxsplice.embedding import _contents
from jaxsplice.embedding._checkpoint import manifest
from jaxsplice.embedding._checkpoint.manifest import CheckpointError, Manifest, ShardFile
from jaxsplice.embedding._checkpoint.progress import Progress
from jaxsplice.embedding._shards import Shards

_T = TypeVar("_T")
_PATH_BYTES = 4096  # One length for all paths, so that saving compiles once.


def save(shards: Shards, folder: Path) -> None:
    """Writes a checkpoint in `folder`. Every process that holds a shard must call it.

    The files' names hold a random token, so they never overwrite those of the last checkpoint,
    which stays valid until the new manifest replaces its own.
    """
    settings = _contents.settings("Table.save", shards)
    counts = _contents.counts_by_shard("Table.save", shards)
    row_bytes = 8 + 4 * (settings.dim + settings.state_dim)
    expected = sum(counts[shard].size * row_bytes for shard in shards.local)

    with contextlib.ExitStack() as stack:

        def begin() -> str | None:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(manifest.locked(folder, shared=False))
            if manifest.is_foreign(folder):
                return None
            _remove_leftovers(folder)
            return secrets.token_hex(8)

        token = _by_leader(shards, folder, begin)
        if token is None:
            raise _not_ours(folder)
        paths = [
            folder / f"shard-{shard:05}-of-{shards.count:05}.{token}.safetensors"
            for shard in range(shards.count)
        ]
        mine = [paths[shard] for shard in shards.local]
        try:
            # Each byte is written, then read back for its checksum.
            with Progress(f"Saving {folder.name}", 2 * expected, lambda: _size(mine)) as progress:
                files = _write_shards(shards, folder, paths, progress)
        except BaseException:
            _remove(mine)
            raise

        def commit() -> bool:
            if manifest.is_foreign(folder):  # Other programs do not take our lock.
                _remove(paths)
                return False
            try:
                manifest.write(folder, Manifest(settings, files))
            finally:
                _remove_leftovers(folder)
            return True

        if not _by_leader(shards, folder, commit):
            raise _not_ours(folder)


def _not_ours(folder: Path) -> CheckpointError:
    return CheckpointError(
        f"{folder / manifest.NAME} belongs to another program, or is damaged or unreadable, so the "
        "table was not saved; save to an empty folder"
    )


def _write_shards(
    shards: Shards, folder: Path, paths: list[Path], progress: Progress
) -> tuple[ShardFile, ...]:
    """Has each shard write its file, and describes the files once they are on the disk."""
    names = [os.fsencode(path.absolute()) for path in paths]
    width = max(_PATH_BYTES, *map(len, names))
    codes, instants = shards.save(np.array(names, f"S{width}").view(np.uint8).reshape(-1, width))

    if len(set(instants[codes == 0])) > 1:
        raise CheckpointError(
            f"{folder} was not saved: another thread wrote to the table between its shards; "
            "save from the thread that trains"
        )

    def finish(shard: int) -> tuple[str, int, str]:
        if code := int(codes[shard]):
            raise OSError(code, os.strerror(code))
        file = manifest.describe(paths[shard], progress)
        manifest.flush(paths[shard])
        return dataclasses.astuple(file)

    return tuple(ShardFile(*file) for file in _together(shards, folder, finish))


def _together(shards: Shards, folder: Path, work: Callable[[int], _T]) -> list[_T]:
    """Runs `work` for each shard in its own process. All get every result, or the first error."""

    def attempt(shard: int) -> tuple[int, _T | None]:
        try:
            return 0, work(shard)
        except OSError as error:
            return error.errno or errno.EIO, None

    outcomes = shards.exchange(attempt)
    for code, _ in outcomes:
        if code:
            raise OSError(code, f"{os.strerror(code)}; the table was not saved", str(folder))
    return [cast(_T, result) for _, result in outcomes]


def _by_leader(shards: Shards, folder: Path, work: Callable[[], _T]) -> _T | None:
    """Runs `work` in the process of shard 0 alone. All get its result, or its error."""
    return _together(shards, folder, lambda shard: None if shard else work())[0]


def _remove_leftovers(folder: Path) -> None:
    """Removes the files of older and of killed saves."""
    current = set()
    if (folder / manifest.NAME).exists():
        try:
            current = {file.name for file in manifest.read(folder).files}
        except CheckpointError:
            return  # A newer release may still be able to use them.
    patterns = (manifest.SHARD_FILE, manifest.DRAFT_FILE)
    ours = [path for path in folder.iterdir() if any(p.fullmatch(path.name) for p in patterns)]
    _remove([path for path in ours if path.name not in current])


def _remove(paths: Collection[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()


def _size(paths: Collection[Path]) -> int:
    total = 0
    for path in paths:
        with contextlib.suppress(OSError):
            total += path.stat().st_size
    return total
