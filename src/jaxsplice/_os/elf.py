"""Reads the names in a library's dynamic tables, without loading it."""

import mmap
import struct
from collections.abc import Collection
from pathlib import Path

_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_DYNAMIC_SYMBOLS, _DYNAMIC = 11, 6
_SONAME = 14


def defined(library: Path, symbols: Collection[str]) -> set[str]:
    """Those of the symbols that a shared library or a static archive defines."""
    wanted = {symbol.encode() + b"\0": symbol for symbol in symbols}
    if library.suffix == ".a":
        index = _archive_index(library)
        return {symbol for name, symbol in wanted.items() if b"\0" + name in index}
    table, strings = _table(library, _DYNAMIC_SYMBOLS)
    if not any(name in strings for name in wanted):
        return set()
    entries = _SYMBOL.iter_unpack(table)
    return {_string(strings, name) for name, _, _, section, _, _ in entries if section} & {*symbols}


def soname(library: Path) -> str | None:
    table, strings = _table(library, _DYNAMIC)
    entries = struct.iter_unpack("<qQ", table)
    return next((_string(strings, value) for tag, value in entries if tag == _SONAME), None)


def _string(strings: bytes, start: int) -> str:
    return strings[start : strings.find(b"\0", start)].decode("utf-8", "surrogateescape")


def _table(library: Path, kind: int) -> tuple[bytes, bytes]:
    """A section and its strings. Both are empty for other files, such as linker scripts."""
    try:
        with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            if data[:6] == b"\x7fELF\x02\x01":
                (start,), (count,) = (
                    struct.unpack("<Q", data[40:48]),
                    struct.unpack("<H", data[60:62]),
                )
                sections = list(_SECTION.iter_unpack(data[start : start + count * _SECTION.size]))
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
