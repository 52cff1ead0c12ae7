"""The tables of a state. Each is stored once, as the folder that `Table.save` writes."""

from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from jaxsplice._resources import lifetime
from jaxsplice.embedding import CheckpointError, Table
from jaxsplice.embedding._checkpoint import manifest
from jaxsplice.embedding._shards import Split
from jaxsplice.orbax._index import SavedTable


def save(folder: Path, tables: Mapping[str, Table]) -> list[SavedTable]:
    """Writes every table. It is an error if any of them changes meanwhile."""
    if gone := [name for name, table in tables.items() if _record(table) is None]:
        raise CheckpointError(f"jso.Save: the table at {gone[0]} is closed, or its id was altered")
    groups = _group(tables)
    distinct = [tables[names[0]] for names in groups]
    before = list(map(_version, distinct))
    saved = []
    for number, (names, table) in enumerate(zip(groups, distinct, strict=True)):
        saved.append(SavedTable(names, 1 if _spans_processes(table) else jax.process_count()))
        table.save(_folder(folder, number, saved[-1], jax.process_index()))
    for names, table, version in zip(groups, distinct, before, strict=True):
        if _version(table) != version:
            raise CheckpointError(
                f"jso.Save: another thread wrote to {names[0]} during the save, so the state is "
                "not from one instant; save from the thread that trains"
            )
    return saved


def restore(folder: Path, saved: list[SavedTable], like: Mapping[str, Table]) -> dict[str, Table]:
    """New tables by name, each sharded as its counterpart in `like`."""
    _require_same_sharing(saved, like)
    tables: dict[str, Table] = {}
    for number, each in enumerate(saved):
        mesh, axis = _placement(like[each.names[0]])
        source = _source(folder, number, each, like[each.names[0]])
        settings = manifest.read(source).settings
        for name in each.names:
            if (like[name].dim, like[name]._key_dtype) != (settings.dim, settings.key_dtype):
                raise CheckpointError(
                    f"jso.Restore: {name} is {like[name]}, but was saved with dim={settings.dim} "
                    f"and key_dtype={settings.key_dtype!r}"
                )
        tables |= dict.fromkeys(each.names, Table.load(source, mesh=mesh, axis=axis))
    return tables


def _folder(folder: Path, number: int, saved: SavedTable, process: int) -> Path:
    return folder / (f"table-{number}" + (f"-process-{process}" if saved.copies > 1 else ""))


def _source(folder: Path, number: int, saved: SavedTable, like: Table) -> Path:
    """The copy that this process loads: its own, or else one that stands for them all."""
    if saved.copies == jax.process_count() and not _spans_processes(like):
        return _folder(folder, number, saved, jax.process_index())
    copies = [_folder(folder, number, saved, process) for process in range(saved.copies)]
    contents = {
        (each.settings, *(file.sha256 for file in each.files))
        for each in map(manifest.read, copies)
    }
    if len(contents) > 1:
        raise CheckpointError(
            f"jso.Restore: each of {saved.copies} processes had a different table at "
            f"{saved.names[0]}. Restore it as it was saved, or read one with "
            f"Table.load({str(copies[0])!r})"
        )
    return copies[0]


def _require_same_sharing(saved: list[SavedTable], like: Mapping[str, Table]) -> None:
    """Refuses to tie tables that the model keeps apart, or to part those that it ties."""
    known = {name: table for name, table in like.items() if _record(table) is not None}
    then = {name: [n for n in each.names if n in known] for each in saved for name in each.names}
    for names in _group(known):
        if set(names) != set(then[names[0]]):
            raise CheckpointError(
                f"jso.Restore: one table is at {names}, but the saved one was at {then[names[0]]}"
            )


def _group(tables: Mapping[str, Table]) -> list[list[str]]:
    """The names of each table. After `jit`, one table is several Python objects with one id."""
    groups: dict[lifetime.Record | None, list[str]] = {}
    for name, table in tables.items():
        groups.setdefault(_record(table), []).append(name)
    return list(groups.values())


def _record(table: Table) -> lifetime.Record | None:
    """The object behind a table. None if it was freed, or if the table is only a shape."""
    (leaf,) = jax.tree.leaves(table._shards.handle)
    return lifetime.find(leaf) if isinstance(leaf, jax.Array | np.ndarray) else None


def _placement(table: Table) -> tuple[Mesh | None, str | None]:
    shards = table._shards
    return (shards.mesh, shards.axis) if isinstance(shards, Split) else (None, None)


def _spans_processes(table: Table) -> bool:
    mesh, _ = _placement(table)
    return mesh is not None and mesh.is_multi_process


def _version(table: Table) -> list[int]:
    """It differs after any write to the rows."""
    return [int(each) for each in table._shards.each("version")]
