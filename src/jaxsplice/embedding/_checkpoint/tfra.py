"""Reads the files that TensorFlow Recommenders Addons saves for a dynamic embedding."""

import collections
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jaxsplice.embedding._checkpoint.load import BLOCK_BYTES
from jaxsplice.embedding._checkpoint.manifest import CheckpointError

_FILE = re.compile(
    r"(?P<stem>(?P<name>.+)_mht_(?P<part>\d+)of(?P<parts>\d+)"
    r"(?:_rank(?P<rank>\d+)_size(?P<ranks>\d+))?)-(?:keys|values)"
)


def find(folder: Path, dim: int, name: str | None) -> list[Path]:
    """The files of one variable, less their endings, once all are known to be there and whole."""
    variables = collections.defaultdict(list)
    for path in sorted(folder.iterdir()) if folder.is_dir() else []:
        if match := _FILE.fullmatch(path.name):
            variables[match["name"]].append(match)
    if not variables:
        raise CheckpointError(
            f"{folder} has no TFRA files, named like emb_mht_1of2_rank0_size1-keys"
        )
    if name is None and len(variables) == 1:
        (name,) = variables
    if name not in variables:
        raise CheckpointError(f"{folder} holds {sorted(variables)}; pass one of them as name=")
    matches = variables[name]
    stems = sorted({folder / match["stem"] for match in matches})
    layouts = {int(match["parts"]) * int(match["ranks"] or 1) for match in matches}
    if layouts != {len(stems)}:
        raise CheckpointError(
            f"{folder} has {len(stems)} shards of '{name}', but their names say there are "
            f"{' or '.join(map(str, sorted(layouts)))}: some are missing, or from another save"
        )
    for stem in stems:
        _check_sizes(stem, dim)
    return stems


def blocks(stems: list[Path], dim: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Keys and their rows. TFRA's rule for shards differs between builds, so it is not used."""
    step = max(1, BLOCK_BYTES // (8 + 4 * dim))
    for stem in stems:
        with open(f"{stem}-keys", "rb") as key_file, open(f"{stem}-values", "rb") as row_file:
            while (keys := np.frombuffer(key_file.read(8 * step), "<i8")).size:
                rows = np.frombuffer(row_file.read(4 * dim * keys.size), "<f4")
                yield keys, rows.reshape(-1, dim)


def _check_sizes(stem: Path, dim: int) -> None:
    keys, values = Path(f"{stem}-keys"), Path(f"{stem}-values")
    for path in (keys, values):
        if not path.is_file():
            raise CheckpointError(f"{path} is missing")
    count, rest = divmod(keys.stat().st_size, 8)
    if rest:
        raise CheckpointError(f"{keys} is truncated, or its keys are not int64")
    size = values.stat().st_size
    if size != 4 * dim * count:
        fits = count and size and size % (4 * count) == 0
        cause = f"its rows seem to have dim={size // (4 * count)}" if fits else "it is truncated"
        raise CheckpointError(
            f"{values} has {size} bytes, but {count} float32 rows of dim={dim} take "
            f"{4 * dim * count}: {cause}"
        )
