"""The Orbax handler, and the arguments that select it.

Rows change in place, so they are written before `save` returns. Arrays do not, and Orbax's own
handler writes them in the background. Orbax then commits the whole folder with one rename.
"""

import asyncio
import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path

import jax
import orbax.checkpoint as ocp
from etils import epath

from jaxsplice._order import queue
from jaxsplice.embedding import CheckpointError
from jaxsplice.embedding._checkpoint.folders import local_folder
from jaxsplice.orbax import _arrays, _index, _tables
from jaxsplice.orbax._state import take_apart

_ARRAYS = "arrays"  # The folder of Orbax's own handler.


class Handler(ocp.AsyncCheckpointHandler):
    """Stores a state's tables, and leaves its arrays to Orbax's standard handler."""

    def __init__(self) -> None:
        self._standard = ocp.StandardCheckpointHandler()

    @classmethod
    def typestr(cls) -> str:
        """The name that Orbax stores, which must outlive this class's."""
        return _index.FORMAT

    def save(self, directory: epath.Path, args: "Save") -> None:
        if arrays := _save_all_but_arrays(local_folder(directory), args):
            self._standard.save(directory / _ARRAYS, args=ocp.args.StandardSave(arrays))

    async def async_save(self, directory: epath.Path, args: "Save") -> list[ocp.Future]:
        folder = local_folder(directory)
        # Orbax makes the folder in the background, and this future first waits for that.
        ocp.future.CommitFutureAwaitingContractedSignals(asyncio.sleep(0)).result()
        if not (arrays := _save_all_but_arrays(folder, args)):
            return []
        standard = ocp.args.StandardSave(arrays)
        return await self._standard.async_save(directory / _ARRAYS, args=standard) or []

    def finalize(self, directory: epath.Path) -> None:
        if (directory / _ARRAYS).exists():
            self._standard.finalize(directory / _ARRAYS)

    def restore(self, directory: epath.Path, args: "Restore") -> object:
        folder = local_folder(directory)
        like, index = take_apart("jso.Restore", args.item), _index.read(folder)
        _require_same("tables", like.tables, [name for each in index.tables for name in each.names])
        _require_same("arrays", like.arrays, index.arrays)
        _require_same("strings", like.texts, index.texts)
        arrays = {}
        if like.arrays:
            arrays = _arrays.restore(self._standard, directory / _ARRAYS, like.arrays)
        return like.rebuild(
            arrays | index.texts | _tables.restore(folder, index.tables, like.tables)
        )

    def close(self) -> None:
        self._standard.close()


@ocp.args.register_with_handler(Handler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.CheckpointArgs):
    """Has Orbax save any pytree, with all that `Table.save` stores for each table in it.

    The tables are written before the manager's `save` returns, so training may go on at once.

    Example:
        >>> import os, orbax.checkpoint as ocp
        >>> from jaxsplice import orbax as jso
        >>> with ocp.CheckpointManager(os.path.abspath("run")) as manager:
        ...     manager.save(0, args=jso.Save({"w": jnp.ones(2), "table": embedding.Table(2)}))
        True
    """

    __module__ = "jaxsplice.orbax"
    item: object

    def __post_init__(self) -> None:
        # Under an event loop, as in a notebook, Orbax runs the handler on another thread.
        self._queue = queue.current.queue


@ocp.args.register_with_handler(Handler, for_restore=True)
@dataclasses.dataclass
class Restore(ocp.args.CheckpointArgs):
    """Has Orbax restore what `Save` stored, with the structure and the sharding of `item`.

    The result holds new tables, and those of `item` are left as they are.

    Example:
        >>> import os, orbax.checkpoint as ocp
        >>> from jaxsplice import orbax as jso
        >>> table = embedding.Table(2)
        >>> table.insert([7], [[1, 2]])
        >>> with ocp.CheckpointManager(os.path.abspath("run")) as manager:
        ...     _ = manager.save(0, args=jso.Save([table]))
        ...     manager.wait_until_finished()
        ...     (restored,) = manager.restore(0, args=jso.Restore([embedding.Table(2)]))
        >>> restored.lookup(7).tolist()
        [1.0, 2.0]
    """

    __module__ = "jaxsplice.orbax"
    item: object


def _save_all_but_arrays(folder: Path, args: Save) -> Mapping[str, object]:
    """Writes the tables and the index. Gives the arrays, whose folder then exists."""
    queue.finish()
    if failures := args._queue.drain():
        raise CheckpointError("jso.Save: a call failed before the save") from failures[0]
    state = take_apart("jso.Save", args.item)
    tables = _tables.save(folder, state.tables)
    if jax.process_index() == 0:
        _index.write(folder, _index.Index(list(state.arrays), dict(state.texts), tables))
    if state.arrays:
        (folder / _ARRAYS).mkdir(exist_ok=True)
    return state.arrays


def _require_same(kind: str, wanted: Collection[str], saved: Collection[str]) -> None:
    if set(wanted) != set(saved):
        raise CheckpointError(
            f"jso.Restore: the state's {kind} are not those that were saved. Only in the state: "
            f"{sorted({*wanted} - {*saved})}. Only in the checkpoint: "
            f"{sorted({*saved} - {*wanted})}"
        )
