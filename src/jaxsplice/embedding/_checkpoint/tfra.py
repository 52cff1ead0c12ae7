"""Reads the files that TensorFlow Recommenders Addons saves for a dynamic embedding.

They have no header, and several layouts fit the same sizes. So the caller states the types. Those
left unstated are `int64` and `float32`, and are checked against the look-alikes.
"""

import collections
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from jaxsplice.embedding._checkpoint.load import BLOCK_BYTES
from jaxsplice.embedding._checkpoint.manifest import CheckpointError
from jaxsplice.embedding._options import OptionError

_FILE = re.compile(
    r"(?P<stem>(?P<name>.+)_mht_(?P<part>\d+)of(?P<parts>\d+)"
    r"(?:_rank(?P<rank>\d+)_size(?P<ranks>\d+))?)-(?:keys|values)"
)
# The first of each is the default.
_KEY_TYPES = tuple(map(np.dtype, ("int64", "int32")))
_ROW_TYPES = tuple(map(np.dtype, ("float32", "float16", ml_dtypes.bfloat16, "float64")))
_SAMPLE_BYTES = 2**22
_BLANKS = (0, 0x7F800000, 0x7FC00000)  # Zero, infinity and NaN as float32, which fit any layout.


@dataclasses.dataclass(frozen=True)
class _Part:
    """The two files of one of TFRA's shards."""

    keys: Path
    rows: Path


@dataclasses.dataclass(frozen=True)
class _Layout:
    keys: np.dtype
    rows: np.dtype

    def fits(self, part: _Part, dim: int) -> bool:
        count, rest = divmod(part.keys.stat().st_size, self.keys.itemsize)
        return not rest and part.rows.stat().st_size == count * dim * self.rows.itemsize

    def __str__(self) -> str:
        return f'saved_keys="{self.keys}", saved_rows="{self.rows}"'


def read(
    folder: Path,
    dim: int,
    name: str | None,
    saved_keys: DTypeLike | None,
    saved_rows: DTypeLike | None,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Blocks of keys and their `float32` rows.

    TFRA's rule for which shard has a key differs between builds, so it is not used.
    """
    layout = _Layout(
        _dtype("saved_keys", saved_keys, _KEY_TYPES), _dtype("saved_rows", saved_rows, _ROW_TYPES)
    )
    parts = _find(folder, name)
    for part in parts:
        if not layout.fits(part, dim):
            raise CheckpointError(_misfit(part, layout, dim) + _advice(parts, dim))
    if saved_keys is None and saved_rows is None and _may_be_narrow(parts, dim):
        raise CheckpointError(
            f"{folder} does not show which types it holds, as TFRA does not record them"
            + _advice(parts, dim)
        )
    for part in parts:
        yield from _blocks(part, layout, dim)


def _dtype(option: str, given: DTypeLike | None, choices: tuple[np.dtype, ...]) -> np.dtype:
    try:
        dtype = choices[0] if given is None else np.dtype(given)
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype not in choices:
        names = " or ".join(f'"{each}"' for each in choices)
        raise OptionError(f"Table.from_tfra: '{option}' must be {names}, not {given!r}")
    return dtype


def _find(folder: Path, name: str | None) -> list[_Part]:
    """The files of one variable, once all are known to be there."""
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
    parts = [_Part(Path(f"{stem}-keys"), Path(f"{stem}-values")) for stem in stems]
    for part in parts:
        for path in (part.keys, part.rows):
            if not path.is_file():
                raise CheckpointError(f"{path} is missing")
    return parts


def _blocks(part: _Part, layout: _Layout, dim: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    key_bytes, row_bytes = layout.keys.itemsize, dim * layout.rows.itemsize
    step = max(1, BLOCK_BYTES // (8 + max(row_bytes, 4 * dim)))
    with open(part.keys, "rb") as key_file, open(part.rows, "rb") as row_file:
        while (keys := np.frombuffer(key_file.read(key_bytes * step), layout.keys)).size:
            saved = np.frombuffer(row_file.read(row_bytes * keys.size), layout.rows)
            try:
                with np.errstate(over="raise", under="ignore", invalid="ignore"):
                    rows = saved.astype(np.float32, copy=False)
            except FloatingPointError:
                raise CheckpointError(
                    f"{part.rows} has a number too large for float32, or is not {layout.rows}"
                ) from None
            yield keys, rows.reshape(-1, dim)


def _misfit(part: _Part, layout: _Layout, dim: int) -> str:
    """Why the sizes of a part are not those of a layout."""
    count, rest = divmod(part.keys.stat().st_size, layout.keys.itemsize)
    if rest:
        return f"{part.keys} is truncated, or its keys are not {layout.keys}"
    size, column = part.rows.stat().st_size, count * layout.rows.itemsize
    whole = count and size and size % column == 0
    cause = f"its rows seem to have dim={size // column}" if whole else "it seems truncated"
    return (
        f"{part.rows} has {size} bytes, but {count} {layout.rows} rows of dim={dim} take "
        f"{column * dim}: {cause}"
    )


def _advice(parts: list[_Part], dim: int) -> str:
    """A sentence that lists the layouts that fit all the sizes, if any do."""
    layouts = [_Layout(keys, rows) for keys in _KEY_TYPES for rows in _ROW_TYPES]
    fitting = [str(each) for each in layouts if all(each.fits(part, dim) for part in parts)]
    if not fitting:
        return ""
    return (
        f". If dim={dim} is right, pass the variable's key_dtype and value_dtype. "
        f"The sizes fit {'; or '.join(fitting)}"
    )


def _may_be_narrow(parts: list[_Part], dim: int) -> bool:
    """Whether files with the sizes of `int64` and `float32` may be `int32` and 16-bit floats.

    They are not if that reading repeats a key, as the high words of small ids do. Nor are they if
    every other number, which is the low half of a `float32`, is noise or is always zero.
    """
    keys = _sample([part.keys for part in parts], np.int32)
    if not keys.size or np.unique(keys).size < keys.size:
        return False
    sample = _sample([part.rows for part in parts], np.uint32)
    words = sample[~np.isin(sample & 0x7FFFFFFF, _BLANKS)]
    low, high = words & 0xFFFF, words >> 16
    if _huge(high).size:
        return True
    if not low.any():  # Round numbers, unless a column of zeros or sparse rows explain it.
        return dim == 2 or words.size < max(16, 0.75 * sample.size)
    # A column of large counts or of NaNs is huge too, but has one sign or few values.
    huge = _huge(low)
    varied = np.unique(huge & 0x7FFF).size >= 4 and np.unique(huge >> 15).size == 2
    return not varied or huge.size < words.size / 32


def _huge(halves: np.ndarray) -> np.ndarray:
    """Those that are at least 8,192 as `float16`, and far more as `bfloat16`: 1 in 8 of noise."""
    return halves[halves & 0x7000 == 0x7000]


def _sample(paths: list[Path], dtype: type[np.integer]) -> np.ndarray:
    """The start of each file. It takes items in pairs, so that no wider value is split."""
    count = 2 * max(1, _SAMPLE_BYTES // len(paths) // 8)
    return np.concatenate([np.fromfile(path, dtype, count) for path in paths])
