"""Loading: check every file, then show each saved key to every shard, a block at a time."""

import dataclasses
from pathlib import Path

import numpy as np
import safetensors
from jax.sharding import Mesh

import jaxsplice as js
from jaxsplice.embedding import _contents, _shards
from jaxsplice.embedding._checkpoint import manifest
from jaxsplice.embedding._checkpoint.manifest import CheckpointError, ShardFile
from jaxsplice.embedding._checkpoint.progress import Progress
from jaxsplice.embedding._keys import as_words
from jaxsplice.embedding._settings import Settings
from jaxsplice.embedding._shards import Shards

BLOCK_BYTES = 2**23


@dataclasses.dataclass(frozen=True)
class _Tensor:
    """An array that a shard's file must hold. `dtype` is spelled as in safetensors."""

    name: str
    dtype: str
    width: int | None = None  # None for a vector.


@dataclasses.dataclass(frozen=True)
class _Group:
    """Tensors with one entry a key, the method that takes them, and its field of `Counts`."""

    method: str
    counted_as: str
    tensors: tuple[_Tensor, ...]


def load(folder: Path, mesh: Mesh | None, axis: str | None) -> tuple[Settings, Shards]:
    """Makes a table from the checkpoint in `folder`, which may have had any number of shards."""
    with manifest.locked(folder, shared=True):
        saved = manifest.read(folder)
        settings = saved.settings
        paths = [folder / file.name for file in saved.files]
        total = sum(map(_check_size, paths, saved.files))
        with Progress(f"Loading {folder.name}", 2 * total) as progress:
            for path, file in zip(paths, saved.files, strict=True):
                _check_contents(path, file, progress)
            groups = _groups(settings, saved.version)
            lengths = [_lengths(path, groups) for path in paths]
            counters = _counters(paths)
            shards = _shards.create(settings, mesh, axis)
            shards.each("restore_counters", as_words(counters))
            for path, by_group in zip(paths, lengths, strict=True):
                for group, length in zip(groups, by_group, strict=True):
                    _restore(shards, settings, path, group, length, int(counters[0]), progress)
    counts = _contents.counts("Table.load", shards)
    loaded = [getattr(counts, group.counted_as) for group in groups]
    if loaded != np.sum(lengths, axis=0).tolist():
        raise CheckpointError(f"{folder} is corrupt: it holds a key twice")
    if counts.size > (settings.capacity or counts.size):
        raise CheckpointError(f"{folder} is corrupt: it holds more keys than its capacity")
    return settings, shards


def _groups(settings: Settings, version: int) -> tuple[_Group, ...]:
    """The layout of a shard's file, apart from its counters. Each group starts with its keys."""
    rows = (
        _Tensor("keys", "I64"),
        *([_Tensor("written", "I64")] if version > 1 else []),
        _Tensor("ranks", "I64", 2 if settings.capacity else 0),
        _Tensor("rows", "F32", settings.dim),
        _Tensor("state", "F32", settings.state_dim),
    )
    waiting = (_Tensor("waiting_keys", "I64"), _Tensor("waiting_counts", "U32"))
    pending = (
        _Tensor("pending_keys", "I64"),
        _Tensor("pending_counts", "U32", 2),
        _Tensor("pending_gradients", "F32", settings.dim),
    )
    return (
        _Group("restore_rows", "size", rows),
        _Group("restore_waiting", "waiting", waiting),
        _Group("restore_pending", "pending", pending),
    )


def _check_size(path: Path, file: ShardFile) -> int:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing from the checkpoint")
    size = path.stat().st_size
    if size != file.bytes:
        raise CheckpointError(
            f"{path} is truncated or corrupt: it has {size} bytes, but {file.bytes} were saved"
        )
    return size


def _check_contents(path: Path, file: ShardFile, progress: Progress) -> None:
    if manifest.describe(path, progress) != file:
        raise CheckpointError(f"{path} is corrupt: its checksum does not match the manifest")


def _lengths(path: Path, groups: tuple[_Group, ...]) -> list[int]:
    """Checks each tensor's type and shape, and gives the number of keys in each group."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            names = file.keys()
            slices = {name: file.get_slice(name) for name in names}
            found = {name: (part.get_dtype(), part.get_shape()) for name, part in slices.items()}
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is corrupt: {error}") from error
    lengths, expected = [], {"counters": ("I64", [5])}
    for group in groups:
        _, shape = found.get(group.tensors[0].name, ("", []))
        lengths.append(shape[0] if shape else 0)
        for tensor in group.tensors:
            widths = [] if tensor.width is None else [tensor.width]
            expected[tensor.name] = (tensor.dtype, [lengths[-1], *widths])
    for name, form in expected.items():
        if found.get(name) != form:
            raise CheckpointError(f"{path} is corrupt: '{name}' is {found.get(name)}, not {form}")
    return lengths


def _counters(paths: list[Path]) -> np.ndarray:
    """The shards' common counters, and last the sum of their evictions."""
    counters = []
    for path in paths:
        with safetensors.safe_open(path, "numpy") as file:
            counters.append(file.get_tensor("counters"))
        steps, _, pending_ids, *_ = counters[-1]
        if steps >= 2**60 or pending_ids >= 2**31:
            raise CheckpointError(f"{path} is corrupt: its counters are out of range")
        if counters[-1].min() < 0 or (counters[-1][:-1] != counters[0][:-1]).any():
            raise CheckpointError(f"{path} is corrupt: its counters do not fit {paths[0].name}")
    return np.append(counters[0][:-1], sum(each[-1] for each in counters))


def _restore(
    shards: Shards,
    settings: Settings,
    path: Path,
    group: _Group,
    length: int,
    steps: int,
    progress: Progress,
) -> None:
    """Sends one group of a file to every shard, and each keeps the keys that it owns."""
    step = max(1, BLOCK_BYTES // (32 + 4 * (settings.dim + settings.state_dim)))
    for begin in range(0, length, step):
        end = min(begin + step, length)
        # The file is mapped, so opening it for each block keeps it out of the resident memory.
        with safetensors.safe_open(path, "numpy") as file:
            block = {tensor.name: _slice(file, tensor, begin, end) for tensor in group.tensors}
        keys = block[group.tensors[0].name]
        if (keys.astype(settings.key_dtype) != keys).any():
            raise CheckpointError(f"{path} is corrupt: its keys do not fit {settings.key_dtype}")
        if "ranks" in block and (block["ranks"][:, 1:] <= 0).any():
            raise CheckpointError(f"{path} is corrupt: its eviction ranks are not positive")
        if "rows" in block:
            # Version 1 does not say when a row was written, so it may have been last of all.
            written = block.get("written", np.full(len(keys), 2 * steps + 1, np.int64))
            if written.min() < 0 or written.max() > 2 * steps + 1:
                raise CheckpointError(f"{path} is corrupt: a row was written at no step of its own")
            block = {"keys": keys, "written": written} | block
        arrays = [as_words(x) if x.dtype == np.int64 else x for x in block.values()]
        shards.each(group.method, *arrays)
        js.sync()  # Blocks must not pile up in the queue.
        progress.advance(sum(array.nbytes for array in arrays))


def _slice(file: safetensors.safe_open, tensor: _Tensor, begin: int, end: int) -> np.ndarray:
    if tensor.width == 0:
        return np.empty((end - begin, 0), np.int64 if tensor.dtype == "I64" else np.float32)
    return file.get_slice(tensor.name)[begin:end]
