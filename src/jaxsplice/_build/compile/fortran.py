"""Reads Fortran files, and compiles each after those whose modules it uses."""

import dataclasses
import graphlib
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from pathlib import Path

from jaxsplice._build.cache.store import Product, Read, cached
from jaxsplice._build.compile.search import Found, find_libraries
from jaxsplice._build.compile.steps import Unit
from jaxsplice._build.compile.toolchain import Compiler
from jaxsplice._errors import BuildError

SUFFIXES = (".f", ".for", ".f90", ".f95", ".f03", ".f08", ".F", ".F90", ".F95", ".F03", ".F08")

_FLAGS = re.IGNORECASE | re.MULTILINE
_DEFINES = re.compile(r"^[ \t]*module[ \t]+(\w+)[ \t]*(?:[!;].*)?$", _FLAGS)
_USES = re.compile(
    r"(?:^|;)[ \t]*(?:use(?:[ \t]*,[ \t]*\w+)?[ \t:]+|submodule\s*\(\s*)(\w+)", _FLAGS
)
_INCLUDES = re.compile(r"""^[ \t]*include[ \t]*['"](.+?)['"]""", _FLAGS)
_COMMENT = re.compile(r"""("[^"\n]*"|'[^'\n]*')|!(?!\$).*""")
_FIXED_FORM_COMMENT = re.compile(r"^[c*].*", _FLAGS)
# Free form marks the line that is continued, and fixed form the sixth column of the next.
_CONTINUATION = re.compile(r"&[ \t]*\n\s*&?")
_FIXED_FORM_CONTINUATION = re.compile(r"\n(?:[ \t]*\n)*(?: {5}[^\s0]|\t[1-9])")
_PROCEDURE = re.compile(
    r"""^[^'"\n]*?\b(?:subroutine|function)[ \t]+(\w+)[ \t]*\(([\w, \t]*)\)(.*)""", _FLAGS
)
_BIND = re.compile(r"""\bbind\s*\(\s*c\s*(?:,\s*name\s*=\s*['"]\s*(\w*)|\))""", _FLAGS)
_OBJECT = "product.o"
# The functions that take a lock, each with the one that frees it. I/O locks its unit.
_LOCKS = {
    "_gfortran_st_read": "_gfortran_st_read_done",
    "_gfortran_st_write": "_gfortran_st_write_done",
    "GOMP_critical_start": "GOMP_critical_end",
    "GOMP_critical_name_start": "GOMP_critical_name_end",
    "omp_set_lock_": "omp_unset_lock_",
    "omp_set_nest_lock_": "omp_unset_nest_lock_",
}


@dataclasses.dataclass(frozen=True)
class Procedure:
    """The heading of a subroutine or function."""

    symbol: str  # Its name in C, if it has one.
    names: tuple[str, ...]  # Those of its parameters, in lower case.


def runtime(compiler: Compiler) -> Found:
    return find_libraries(["gfortran"], [], compiler)


def locks_in(objects: Sequence[Product]) -> dict[str, str]:
    """The functions by which compiled Fortran takes locks, and those by which it frees them."""
    codes = [each.path.read_bytes() for each in objects]
    return {
        take: release
        for take, release in _LOCKS.items()
        if any(take.encode() + b"\0" in code for code in codes)
    }


def _is_fixed_form(path: Path) -> bool:
    return path.suffix.lower() in (".f", ".for")


def _code(path: Path) -> str:
    """A file's text, with no comments and with no `;` in a string."""
    text = path.read_text("latin-1")
    if _is_fixed_form(path):
        text = _FIXED_FORM_COMMENT.sub("", text)
    return _COMMENT.sub(lambda match: (match[1] or "").replace(";", " "), text)


def procedures(path: Path) -> Iterator[Procedure]:
    """Those that a file defines, or has an interface for."""
    continuation = _FIXED_FORM_CONTINUATION if _is_fixed_form(path) else _CONTINUATION
    for name, listed, rest in _PROCEDURE.findall(continuation.sub("", _code(path))):
        bind = _BIND.search(rest)
        symbol = (bind[1] or name.lower()) if bind else f"{name.lower()}_"
        yield Procedure(symbol, tuple(re.findall(r"\w+", listed.lower())))


def compile_objects(units: Sequence[Unit], pool: Executor) -> list[Product]:
    texts = {unit: _code(Path(str(unit.code))) for unit in units}
    homes = {name.lower(): unit for unit in units for name in _DEFINES.findall(texts[unit])}
    needs = {
        unit: {homes.get(name.lower(), unit) for name in _USES.findall(texts[unit])} - {unit}
        for unit in units
    }
    order = graphlib.TopologicalSorter(needs)
    try:
        order.prepare()
    except graphlib.CycleError as error:
        names = ", ".join(unit.title for unit in error.args[1][1:])
        raise BuildError(f"the Fortran files {names} use each other's modules") from None
    bundles: dict[Unit, Product] = {}
    while order.is_active():
        ready = order.get_ready()
        used = [[bundles[other] for other in units if other in needs[unit]] for unit in ready]
        bundles.update(zip(ready, pool.map(_bundle, ready, used), strict=True))
        order.done(*ready)
    return [_object(unit, bundles[unit]) for unit in units]


def _bundle(unit: Unit, used: list[Product]) -> Product:
    """The file's object and its modules, as one product."""
    path = Path(str(unit.code))

    def make(output: Path) -> Read:
        folder = output.parent
        for bundle in used:
            with zipfile.ZipFile(bundle.path) as archive:
                archive.extractall(folder, set(archive.namelist()) - {_OBJECT})
        # Only a preprocessed file can list what it reads, and preprocessing changes others.
        preprocessed = path.suffix[1] == "F" or "-cpp" in unit.flags
        placed = dataclasses.replace(
            unit, flags=(f"-I{folder}", f"-J{folder}", *unit.flags), lists_files=preprocessed
        )
        read = placed.run(folder / _OBJECT, ["-c"])
        with zipfile.ZipFile(output, "w") as archive:
            for file in [folder / _OBJECT, *sorted(folder.glob("*.*mod"))]:
                archive.writestr(zipfile.ZipInfo(file.name), file.read_bytes())
        folders = [Path(flag[2:]) for flag in unit.flags if flag.startswith("-I")]
        places = list(_read_by(path, folders, {}))
        # A module's file is a compiler's product, as an archive is, and not something written.
        own = dict.fromkeys([*read.own, *filter(os.path.isfile, places)])
        return Read([*read.files, *places], [each for each in own if not each.endswith("mod")])

    recipe = ["fortran", unit.recipe, [bundle.digest for bundle in used]]
    return cached(recipe, ".zip", f"compiling {unit.title} with {unit.compiler.name}", make)


def _read_by(path: Path, folders: list[Path], seen: dict[str, None]) -> dict[str, None]:
    """Every place where the file's includes and outside modules could be, as a dict's keys."""
    text = _code(path)
    modules = (str(f / f"{name.lower()}.mod") for name in _USES.findall(text) for f in folders)
    seen.update(dict.fromkeys(modules))
    for included in (folder / name for name in _INCLUDES.findall(text) for folder in folders):
        if str(included) not in seen:
            seen[str(included)] = None
            if included.is_file():
                _read_by(included, folders, seen)
    return seen


def _object(unit: Unit, bundle: Product) -> Product:
    def make(output: Path) -> Read:
        with zipfile.ZipFile(bundle.path) as archive:
            output.write_bytes(archive.read(_OBJECT))
        return Read()

    unpacked = cached(["unpack", bundle.digest], ".o", f"unpacking {unit.title}", make)
    return dataclasses.replace(unpacked, own=bundle.own, own_paths=bundle.own_paths)
