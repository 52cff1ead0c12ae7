"""The C++ table, which is built when the package is installed."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, cast

from jax.sharding import Mesh

import jaxsplice as js
from jaxsplice.embedding._signatures import FLAGS, MATH, SIGNATURES, SOURCE, file_name


class Handle(Protocol):
    """A C++ table, or one for each shard. Its methods are those of `SIGNATURES`, and `close`."""

    def __getattr__(self, method: str) -> Callable[..., Any]: ...


class TableClass(Protocol):
    """The class that jaxsplice makes for the C++ table."""

    def __call__(self, **statics: float | str) -> Handle: ...

    def per_device(self, mesh: Mesh, axis: str, /, **statics: float | str) -> Handle: ...


class Library(Protocol):
    """What `SIGNATURES` declares."""

    Table: TableClass
    bags_of: js.Op
    route: js.Op
    add_rows: js.Op


@functools.cache
def library() -> Library:
    """The installed build, or a new one if the source has been edited or is being debugged."""
    debugging = os.environ.get("JAXSPLICE_DEBUG", "").lower() not in ("", "0", "false", "no", "off")
    name = file_name()
    for folder in () if debugging else js.__path__:
        if (path := Path(folder, name)).is_file():
            return cast(Library, js.load(path))
    return cast(Library, js.native(SOURCE, *SIGNATURES, flags=FLAGS, math=MATH))
