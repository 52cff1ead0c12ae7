"""Reads and edits a library's tables, without loading it."""

import mmap
import struct
from collections.abc import Collection
from pathlib import Path

_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_SYMBOLS, _DYNAMIC, _DYNAMIC_SYMBOLS = 2, 6, 11
_WRITABLE = 1
_NEEDED, _SONAME, _RPATH, _INIT_ARRAY, _INIT_ARRAY_SIZE, _RUNPATH = 1, 14, 15, 25, 27, 29
_ENTRY = struct.Struct("<qQ")
_POINTER_BYTES = 8


def defined(library: Path, symbols: Collection[str]) -> set[str]:
    """Those of the symbols that an object, a shared library or a static archive defines."""
    wanted = {symbol.encode() + b"\0": symbol for symbol in symbols}
    if library.suffix == ".a":
        index = _archive_index(library)
        return {symbol for name, symbol in wanted.items() if b"\0" + name in index}
    table, strings = _table(library, _SYMBOLS if library.suffix == ".o" else _DYNAMIC_SYMBOLS)
    if not any(name in strings for name in wanted):
        return set()
    entries = _SYMBOL.iter_unpack(table)
    return {_string(strings, name) for name, _, _, section, _, _ in entries if section} & {*symbols}


def imported(library: Path) -> list[str]:
    """The symbols that a shared library takes from others."""
    table, strings = _table(library, _DYNAMIC_SYMBOLS)
    entries = _SYMBOL.iter_unpack(table)
    return [_string(strings, name) for name, _, _, section, _, _ in entries if name and not section]


def soname(library: Path) -> str | None:
    return next(iter(_texts(library, _SONAME)), None)


def needed(library: Path) -> list[str]:
    """The names of the libraries that the loader loads with this one."""
    return _texts(library, _NEEDED)


def run_path(library: Path) -> list[str]:
    """The folders in which the library tells the loader to look for those."""
    lists = _texts(library, _RPATH) + _texts(library, _RUNPATH)
    return [folder for each in lists for folder in each.split(":")]


def _texts(library: Path, wanted: int) -> list[str]:
    table, strings = _table(library, _DYNAMIC)
    return [_string(strings, value) for tag, value in _ENTRY.iter_unpack(table) if tag == wanted]


def variables(library: Path) -> list[str] | None:
    """The symbols of the data that a library's code may write, or None if it has been stripped."""
    table, strings = _table(library, _SYMBOLS)
    if not table:
        return None
    data = library.read_bytes()
    sections = _sections(data)
    _, _, _, _, at, length, *_ = sections[struct.unpack("<H", data[62:64])[0]]
    writable = {
        index
        for index, (name, _, flags, *_) in enumerate(sections)
        if flags & _WRITABLE
        and not _string(data[at : at + length], name).startswith(".data.rel.ro")
    }
    entries = _SYMBOL.iter_unpack(table)
    return [
        _string(strings, name) for name, _, _, at, _, size in entries if size and at in writable
    ]


def redirect_initializers(library: Path, symbol: str, *, may_jump: bool) -> None:
    """Has the loader call only the function whose address stands first in the object `symbol`.

    The object's next three words get the distance from it to the list of initializers, their
    number, and `may_jump`. A file with no such object is left as it is. Unlike a linker script,
    this works with every linker.
    """
    table, strings = _table(library, _DYNAMIC_SYMBOLS)
    places = [
        (section, address)
        for name, _, _, section, address, _ in _SYMBOL.iter_unpack(table)
        if section and _string(strings, name) == symbol
    ]
    entries = list(_ENTRY.iter_unpack(_table(library, _DYNAMIC)[0]))
    values = dict(entries)
    if not places or _INIT_ARRAY not in values:
        return
    (section, address), count = places[0], values[_INIT_ARRAY_SIZE] // _POINTER_BYTES
    changed = {_INIT_ARRAY: address, _INIT_ARRAY_SIZE: _POINTER_BYTES}
    with open(library, "r+b") as file:
        sections = _sections(file.read())
        _, _, _, section_address, section_offset, *_ = sections[section]
        file.seek(section_offset + address - section_address + _POINTER_BYTES)
        file.write(struct.pack("<qQQ", values[_INIT_ARRAY] - address, count, may_jump))
        file.seek(next(offset for _, kind, _, _, offset, *_ in sections if kind == _DYNAMIC))
        file.writelines(_ENTRY.pack(tag, changed.get(tag, value)) for tag, value in entries)


def _sections(data: bytes | mmap.mmap) -> list[tuple[int, ...]]:
    (start,), (count,) = struct.unpack("<Q", data[40:48]), struct.unpack("<H", data[60:62])
    return list(_SECTION.iter_unpack(data[start : start + count * _SECTION.size]))


def _string(strings: bytes, start: int) -> str:
    return strings[start : strings.find(b"\0", start)].decode("utf-8", "surrogateescape")


def _table(library: Path, kind: int) -> tuple[bytes, bytes]:
    """A section and its strings. Both are empty for other files, such as linker scripts."""
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            if data[:6] == b"\x7fELF\x02\x01":
                sections = _sections(data)
                for _, found, _, _, offset, size, link, *_ in sections:
                    if found == kind:
                        at, length = sections[link][4:6]
                        return data[offset : offset + size], data[at : at + length]
    except (OSError, ValueError, IndexError, struct.error):
        pass
    return b"", b""


def _archive_index(archive: Path) -> bytes:
    """The names in the archive's first member, each between nulls."""
    try:
        with open(archive, "rb") as file:
            header = file.read(68)
            if not header.startswith(b"!<arch>\n/ "):
                return b""
            index = file.read(int(header[56:66]))
    except (OSError, ValueError):
        return b""
    return b"\0" + index[4 + 4 * int.from_bytes(index[:4], "big") :]
