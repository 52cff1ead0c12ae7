"""Source code, from text or from a file as any editor saves it."""

import codecs
import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from jaxsplice._build.text import code
from jaxsplice._errors import BuildError

_FILE_NAME = re.compile(r"[^\n;{}#]*\.(c|cc|cpp|cxx|c\+\+|h|hh|hpp|hxx|cu|cuh)", re.IGNORECASE)
_QUOTED_INCLUDE = re.compile(r'(?:#\s*include|__has_include\s*\()\s*"([^"\n]+)"')
_COMPUTED_INCLUDE = re.compile(r"#\s*include\s+\w")


@dataclass(frozen=True)
class Source:
    """Source text with plain newlines, and its file if it has one."""

    text: str  # Bytes that are not UTF-8 are kept as surrogate escapes.
    path: Path | None = None

    @functools.cached_property
    def code(self) -> str:
        """The text with no comments, and with empty strings."""
        return code(self.text)

    @property
    def is_empty(self) -> bool:
        return not self.code.strip()

    @property
    def folder(self) -> Path | None:
        """Where `#include "..."` looks first: beside a file, or in the working folder for text."""
        if self.path:
            return self.path.parent
        # Naming the folder only when it is used lets other text share one build between folders.
        used = _COMPUTED_INCLUDE.search(self.code) or any(
            not os.path.isabs(name) and os.path.isfile(name)
            for name in _QUOTED_INCLUDE.findall(code(self.text, strings=True))
        )
        return Path.cwd() if used else None


def read_source(source: str | os.PathLike[str] | None, argument: str = "source") -> Source:
    if source is None:
        return Source("")
    if isinstance(source, os.PathLike):
        path = Path(source).absolute()
        try:
            return Source(_tidy(_decode(path.read_bytes())), path)
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise BuildError(f"cannot read the source file {path}: {reason}") from None
    if not isinstance(source, str):
        raise TypeError(f"{argument} must be text or a pathlib.Path, not {type(source).__name__}")
    looks_like_file = _FILE_NAME.fullmatch(source.strip()) and code(source).strip()
    if looks_like_file or ("\n" not in source and os.path.isfile(source)):
        raise BuildError(
            f"{argument} is the file name {source!r}, but a str is taken as source text."
            f" Pass pathlib.Path({source.strip()!r})"
        )
    return Source(_tidy(source))


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    return data.decode("utf-8", "surrogateescape")


def _tidy(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").rstrip() + "\n"


def string_literal(path: os.PathLike[str] | str) -> str:
    """A C string in which no character of the path can be taken for syntax."""
    plain = (
        chr(b) if 32 <= b < 127 and b not in b'"\\?' else f"\\{b:03o}" for b in os.fsencode(path)
    )
    return '"' + "".join(plain) + '"'
