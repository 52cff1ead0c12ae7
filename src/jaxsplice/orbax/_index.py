"""The file that says what an Orbax item of ours holds. docs/embedding-checkpoints.md has it."""

import dataclasses
import json
from pathlib import Path

from jaxsplice.embedding import CheckpointError
from jaxsplice.embedding._checkpoint import manifest

NAME = "jaxsplice.json"
FORMAT = "jaxsplice.orbax"
VERSION = 1


@dataclasses.dataclass(frozen=True)
class SavedTable:
    """One table, however many times the state holds it."""

    names: list[str]
    copies: int  # One, or one for each process if each had a table of its own.


@dataclasses.dataclass(frozen=True)
class Index:
    """The names of all stored leaves, and the values of those that are strings."""

    arrays: list[str]
    texts: dict[str, str]
    tables: list[SavedTable]


def write(folder: Path, index: Index) -> None:
    fields = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(index)}
    (folder / NAME).write_text(json.dumps(fields, indent=2), encoding="utf-8")
    manifest.flush(folder / NAME)


def read(folder: Path) -> Index:
    """The folder's index. Anything wrong with it is a `CheckpointError`."""
    path = folder / NAME
    if not path.is_file():
        raise CheckpointError(
            f"{folder} has no {NAME}, so jso.Save did not write it; restore it as it was saved"
        )
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] == FORMAT and fields["version"] > VERSION:
            raise CheckpointError(
                f"{path} has format version {fields['version']}, which is newer than this "
                f"release's version {VERSION}; upgrade jaxsplice to load it"
            )
        if (fields["format"], fields["version"]) != (FORMAT, VERSION):
            raise ValueError("its format or version is unknown")
        tables = [SavedTable(list(each["names"]), int(each["copies"])) for each in fields["tables"]]
        if not all(each.names and each.copies > 0 for each in tables):
            raise ValueError("its list of tables is wrong")
        return Index(list(fields["arrays"]), dict(fields["texts"]), tables)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise CheckpointError(f"{path} is truncated or corrupt: {error!r}") from error
