"""Compiling and linking as cached steps, for any compiler with GCC's command line."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxsplice._build import text
from jaxsplice._build.cache.stamps import UNKNOWN
from jaxsplice._build.cache.store import Product, Read, cached
from jaxsplice._build.compile import derivative_glue, macros, math
from jaxsplice._build.compile.glue import INITIALIZER_FAILURE, INITIALIZERS, Glue
from jaxsplice._build.compile.headers import own_headers
from jaxsplice._build.compile.toolchain import Compiler
from jaxsplice._build.flags import PATH_OPTIONS, values
from jaxsplice._build.source import Source, read_source, string_literal
from jaxsplice._errors import BuildError
from jaxsplice._os import system

Explain = Callable[[str], str]
"""Turns a failed tool's output into the error's message."""

_MARK = "JS_KERNEL"
_STANDARD_EXCEPTION = re.compile(
    r"\bstd::((logic|domain|length|runtime|range|overflow|underflow)_error|invalid_argument"
    r"|out_of_range)\b"
)
# In the glue, the file's name is in angle brackets.
_COMPILE_ERROR = re.compile(r"^\S.*?(:\d+|\(\d+\)): error\b", re.MULTILINE)


@dataclass(frozen=True)
class Wrapped:
    """A user's source between our own lines."""

    glue: Glue
    source: Source
    suffix: str = ".cc"

    def write(self, folder: Path, *, with_exceptions: bool) -> Path:
        """`with_exceptions` also includes the standard exceptions."""
        # Compilers quote from the file that #line names, so text needs a file too.
        shown = self.source.path or folder / f"source{self.suffix}"
        if self.source.path is None:
            shown.write_bytes(self.source.text.encode("utf-8", "surrogateescape"))
        unit = folder / f"unit{self.suffix}"
        own = self.glue
        parts = [
            macros.before_source(own.includes + "#include <stdexcept>\n" * with_exceptions),
            macros.declarations(own.prototypes, own.names),
            # The empty line ends one that a backslash would continue.
            f"#line 1 {string_literal(shown)}\n{self.source.text}\n\n",
            macros.after_source(own.naming, own.names, own.entries),
        ]
        unit.write_bytes("".join(parts).encode("utf-8", "surrogateescape"))
        return unit


@dataclass(frozen=True)
class Unit:
    """One file to compile."""

    title: str
    compiler: Compiler
    code: Wrapped | Path
    flags: tuple[str, ...]
    explain: Explain
    lists_files: bool = True  # Whether the compiler can say which files it read.
    maps_paths: bool = True  # Whether it can keep our temporary folder out of its output.

    @property
    def recipe(self) -> list[object]:
        code: object = self.code
        if isinstance(code, Wrapped):
            code = [dataclasses.astuple(code.glue), code.source.text, code.source.path]
        return [self.compiler.identity, system.this_cpu().identity, code, _anchored(self.flags)]

    def run(self, output: Path, arguments: Sequence[str]) -> Read:
        """Compiles, and returns the files that the result depends on."""
        folder = output.parent
        rule = folder / "dependencies.d"
        options = [*self.flags]
        if self.lists_files:
            options += ["-MD", "-MF", str(rule)]
        if self.maps_paths:
            options.append(f"-ffile-prefix-map={folder}/=")
        for file in self._attempts(folder):
            rest = [str(file), *arguments, "-o", str(output)]
            done = self.compiler.run([*options, *rest])
            while done.returncode != 0 and (flag := _remedy(done.stdout, options)):
                options.append(flag)
                done = self.compiler.run([*options, *rest])
            first_error = _COMPILE_ERROR.search(done.stdout)
            if done.returncode == 0 or not first_error or first_error[0].startswith("<"):
                break
        _check(done.returncode, done.stdout, output, self.compiler, self.explain)
        read = [str(file), *(each if os.path.exists(each) else UNKNOWN for each in read_rule(rule))]
        # Files in the step's own folder are the cache's, and the first is known to be the user's.
        headers = [each for each in read[1:] if each not in (UNKNOWN, str(file))]
        headers = [each for each in headers if not each.startswith(f"{folder}/")]
        own = [str(file), *own_headers(headers, self.compiler, self.flags)]
        marked = any(map(_mentions_mark, own[1:]))
        if isinstance(self.code, Wrapped):
            marked |= _MARK in self.code.source.code
        if UNKNOWN in read:
            own, marked = [*own, UNKNOWN], True
        return Read([*read, *_shadows(read, self.flags)], own, marked)

    def _attempts(self, folder: Path) -> Iterator[Path]:
        """The file to compile, then any other to try if the user's code in it has an error.

        A kernel fails by throwing, so the standard exceptions come unasked. They are slow to parse,
        and so are left out at first, unless the source plainly names one.
        """
        if isinstance(self.code, Path):
            yield self.code
            return
        if not _STANDARD_EXCEPTION.search(self.code.source.code):
            yield self.code.write(folder, with_exceptions=False)
        yield self.code.write(folder, with_exceptions=True)


def _remedy(printed: str, tried: Sequence[str]) -> str | None:
    """A flag that may cure a compiler's errors."""
    calls_for = {
        derivative_glue.IN_DOUBLE: derivative_glue.NEEDS_DOUBLE in printed,
        math.C_LIBRARY: math.is_blamed(printed),
    }
    return next((flag for flag, does in calls_for.items() if does and flag not in tried), None)


def _mentions_mark(path: str) -> bool:
    try:
        contents = read_source(Path(path)).text
    except BuildError:
        return True
    return _MARK in contents and _MARK in text.code(contents)


@dataclass(frozen=True)
class Link:
    """How objects become a shared library."""

    title: str
    compiler: Compiler
    flags: tuple[str, ...]  # Those that the units were compiled with, as some matter here too.
    arguments: tuple[str, ...]  # What follows the objects.
    inputs: tuple[str, ...]  # The files among them.
    explain: Explain
    own_objects: tuple[Product, ...] = ()  # Ours, which follow the user's.

    @property
    def recipe(self) -> list[object]:
        return [self.arguments, [each.digest for each in self.own_objects]]

    @property
    def tail(self) -> list[str]:
        """The end of the command. A flag may have named the language of the files that follow."""
        objects = [str(each.path) for each in self.own_objects]
        return [*(["-x", "none", *objects] if objects else []), *self.arguments]

    def finish(self, library: Path) -> None:
        """Sees to it that no initializer's throw ends the process that loads the library."""
        wanted = {INITIALIZERS, INITIALIZER_FAILURE}
        if system.defined_symbols(library, wanted) != wanted:
            raise BuildError(
                f"{self.title}: the linker's options hide symbols by which jaxsplice loads the"
                " library. In a version script, write 'global: js_*;'"
            )
        system.redirect_initializers(library, INITIALIZERS)


def compile_object(unit: Unit) -> Product:
    activity = f"compiling {unit.title} with {unit.compiler.name}"
    return cached(["object", unit.recipe], ".o", activity, lambda output: unit.run(output, ["-c"]))


def compile_library(unit: Unit, link: Link) -> Product:
    """Compiles and links in one run of the compiler."""

    def make(output: Path) -> Read:
        read = unit.run(output, link.tail)
        link.finish(output)
        return dataclasses.replace(read, files=[*read.files, *link.inputs])

    activity = f"compiling {unit.title} with {unit.compiler.name}"
    return cached(["library", unit.recipe, link.recipe], system.SHARED_SUFFIX, activity, make)


def link_objects(objects: Sequence[Product], link: Link) -> Product:
    """Links objects. The product has the user's files of them all."""

    def make(output: Path) -> Read:
        paths = [str(each.path) for each in objects]
        done = link.compiler.run([*paths, *link.flags, *link.tail, "-o", str(output)])
        _check(done.returncode, done.stdout, output, link.compiler, link.explain)
        link.finish(output)
        return Read(link.inputs)

    digests = [each.digest for each in objects]
    recipe = ["link", link.compiler.identity, digests, _anchored(link.flags), link.recipe]
    linked = cached(recipe, system.SHARED_SUFFIX, f"linking {link.title}", make)
    own = tuple(digest for each in objects for digest in each.own)
    paths = tuple(dict.fromkeys(path for each in objects for path in each.own_paths))
    marked = any(each.marked for each in objects)
    return dataclasses.replace(linked, own=own, own_paths=paths, marked=marked)


def _check(status: int, printed: str, output: Path, compiler: Compiler, explain: Explain) -> None:
    if status == 0 and output.exists():
        return
    printed = printed.replace(f"{output.parent}/", "").strip()
    silent = f"{compiler.command[0]} ended with status {status} and wrote no output"
    raise BuildError(explain(printed or silent))


def read_rule(rule: Path) -> list[str]:
    """The prerequisites in a Makefile rule that a compiler wrote."""
    if not rule.exists():
        return []
    listed = os.fsdecode(rule.read_bytes()).replace("\\\n", " ")
    words = re.findall(r"(?:\\[ \t#]|[^ \t\n])+", listed.partition(": ")[2])
    paths = (re.sub(r"\\([ \t#:])", r"\1", word).replace("$$", "$") for word in words)
    return [os.path.join(os.getcwd(), path) if path[0] != "/" else path for path in paths]


def _anchored(flags: Sequence[str]) -> list[str]:
    """The flags, with the working folder if any of them is relative to it."""
    paths = [*values(flags, f"{PATH_OPTIONS}|@")]
    paths += [flag for flag in flags if os.path.exists(flag)]
    return [*flags, os.getcwd()] if not all(map(os.path.isabs, paths)) else [*flags]


def _shadows(read: Sequence[str], flags: Sequence[str]) -> Iterator[str]:
    """Paths where a new header would hide one that was read."""
    folders = [os.path.abspath(each) for each in values(flags, "-I|-iquote")]
    for path in read:
        names = [path[len(each) + 1 :] for each in folders if path.startswith(each + "/")]
        for name in names or [path.rpartition("/include/")[2]]:
            if (
                name
                and not os.path.isabs(name)
                and not name.startswith("c++/")
                and "bits/" not in name
            ):
                yield from (os.path.join(folder, name) for folder in folders)
