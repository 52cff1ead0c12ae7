"""Decides which compilers run with which flags, and carries a request through to a library file."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from jaxsplice._build.cache.store import Product
from jaxsplice._build.compile import (
    derivative_casts,
    derivative_errors,
    derivative_glue,
    fortran,
    glue,
    math,
    steps,
)
from jaxsplice._build.compile.diagnose import explain
from jaxsplice._build.compile.headers import INCLUDE
from jaxsplice._build.compile.search import Found, find_libraries
from jaxsplice._build.compile.steps import Link, Unit, Wrapped
from jaxsplice._build.compile.toolchain import Compiler, Language, find_compiler
from jaxsplice._build.flags import for_toolchain, uses_openmp, values
from jaxsplice._build.request import Request
from jaxsplice._errors import BuildError
from jaxsplice._os import system
from jaxsplice._signature.derivative import Engine

# The two math flags let sqrt and selects vectorise, and change no value.
_COMMON = ("-O3", "-fPIC", "-pipe", "-fno-math-errno", "-fno-trapping-math")
# C++20 doubles the time to parse <cmath>. Hidden symbols keep two builds of one source apart.
_CXX = ("-std=c++17", "-fvisibility=hidden")
_OPENMP = "-fopenmp"
_SUFFIXES = {
    **dict.fromkeys((".cc", ".cpp", ".cxx", ".c++", ".C"), Language.CXX),
    ".c": Language.C,
    **dict.fromkeys(fortran.SUFFIXES, Language.FORTRAN),
}


@dataclass(frozen=True)
class Built:
    """A library file in the cache."""

    product: Product
    shared: tuple[str, ...]  # The shared libraries that it was linked to.


def build(request: Request, target: Sequence[str], *, relocatable: bool = False) -> Built:
    """Compiles and links a request, or finds the result in the cache.

    `target` has the flags that choose the CPU. A `relocatable` library may be saved.
    """
    compiler = find_compiler()
    found = find_libraries(request.libraries, request.library_dirs, compiler)
    main = _main_unit(request, compiler, found, target)
    if math.is_defined_in(found.files):
        main = _with_c_library(main)
    if (
        request.sources
        or (request.derivatives and _OPENMP in request.flags)
        or _links_apart(request, found)
    ):
        built = link_units(request, [main], found, target, relocatable)
    else:
        link = _link(request, compiler, found, relocatable)
        make = functools.partial(steps.compile_library, main)
        built = Built(_completed(request, make, link), tuple(found.shared))
    if request.derivatives:
        derivative_casts.check(request, main, built.product)
    return built


def link_units(
    request: Request, first: Sequence[Unit], found: Found, target: Sequence[str], relocatable: bool
) -> Built:
    """Compiles the `first` units and the request's further sources, and links them."""
    languages = [_language(path) for path in request.sources]
    if Language.FORTRAN in languages:
        runtime = fortran.runtime(find_compiler(Language.FORTRAN))
        found = dataclasses.replace(found, files=found.files + runtime.files)
    link = _link(request, find_compiler(), found, relocatable)
    units = [
        _source_unit(request, path, language, found, target)
        for path, language in zip(request.sources, languages, strict=True)
    ]
    modular = [
        unit for unit, kind in zip(units, languages, strict=True) if kind is Language.FORTRAN
    ]
    with ThreadPoolExecutor(system.usable_cores()) as pool:
        others = pool.map(steps.compile_object, [*first, *(u for u in units if u not in modular)])
        objects = [*fortran.compile_objects(modular, pool), *others]
    # The `first` units follow the Fortran ones.
    start, end = len(modular), len(modular) + len(first)
    if math.is_defined_in(each.path for each in objects[:start] + objects[end:]):
        objects[start:end] = (steps.compile_object(_with_c_library(unit)) for unit in first)
    own = []
    if modular:
        locks = fortran.locks_in(objects[:start])
        own.append((_fortran_stop(request, found, locks), [*locks, *locks.values()]))
    make = functools.partial(steps.link_objects, objects)
    return Built(_completed(request, make, link, own), tuple(found.shared))


def _links_apart(request: Request, found: Found) -> bool:
    """Whether to compile first and link then, so that `_completed` need not compile again.

    Headers are slow, and often bring an `assert`. Other flags might not suit the compiler alone.
    """
    flags = [*found.compile_flags, *request.flags]
    plain = "-D", "-I", "-O", "-f", "-m", "-std=", "-pthread"
    return all(flag.startswith(plain) for flag in flags) and "include" in request.source.code


def _completed(
    request: Request,
    make: Callable[[Link], Product],
    link: Link,
    own: Sequence[tuple[Product, Sequence[str]]] = (),
) -> Product:
    """Makes a library, and makes it again if it needs objects of ours, each with what it wraps.

    Only the library without them shows whether the user's code can call `exit`.
    """
    library = make(link)
    if exits := system.exits_to_catch(library.path):
        own = [*own, (_own_object(request, "exits.cc", []), exits)]
    if not own:
        return library
    wrapping = system.wrap_options([symbol for _, symbols in own for symbol in symbols])
    arguments, objects = (*link.arguments, *wrapping), tuple(each for each, _ in own)
    return make(dataclasses.replace(link, arguments=arguments, own_objects=objects))


def _fortran_stop(request: Request, found: Found, locks: Mapping[str, str]) -> Product:
    """The object that makes `stop` an exception."""
    # It has no pragma, and needs only to know that there may be parallel regions.
    flags = ["-D_OPENMP"] * uses_openmp([*request.flags, *found.link_flags])
    if locks:
        flags.append("-DJS_LOCKS=" + " ".join(f"JS_LOCK({a},{b})" for a, b in locks.items()))
    return _own_object(request, "fortran_stop.cc", flags)


def _own_object(request: Request, name: str, macros: Sequence[str]) -> Product:
    """Compiles a file of this folder. Most libraries share its object in the cache."""
    compiler, path = find_compiler(), Path(__file__).with_name(name)
    flags = ("-O1", "-fPIC", *_CXX, "-isystem", str(INCLUDE), *for_toolchain(request.flags))
    unit = Unit(name, compiler, path, (*flags, *macros), _explainer(request, compiler))
    # It is not the user's file, and so must not be part of the library's key.
    return dataclasses.replace(steps.compile_object(unit), own=(), own_paths=(), marked=False)


def _common(request: Request) -> list[str]:
    """The first flags of every file. A failed bounds check could not leave an `omp simd` loop."""
    return [*_COMMON] if request.debug else [*_COMMON, "-fopenmp-simd"]


def _with_c_library(unit: Unit) -> Unit:
    return dataclasses.replace(unit, flags=(*unit.flags, math.C_LIBRARY))


def _language(path: Path) -> Language:
    if path.suffix not in _SUFFIXES:
        raise BuildError(
            f"sources= takes C, C++ and Fortran files ({' '.join(_SUFFIXES)}), not {path}."
            " Headers need only include_dirs=, and objects and archives go in libraries="
        )
    return _SUFFIXES[path.suffix]


def search_flags(request: Request, found: Found) -> list[str]:
    """The macros and header folders that every file of the library is compiled with."""
    flags = glue.defines(request.declared)
    if request.debug:
        flags += ["-DJS_DEBUG", "-g"]
    flags += [f"-I{folder}" for folder in request.include_dirs]
    for folder in [INCLUDE, *found.include_dirs]:
        flags += ["-isystem", str(folder)]
    for folder in found.beside:
        flags += ["-idirafter", folder]
    return flags + found.compile_flags


def _main_unit(request: Request, compiler: Compiler, found: Found, target: Sequence[str]) -> Unit:
    source = request.source
    elsewhere = source.is_empty and bool(request.sources or request.libraries)
    beside = ["-iquote", str(source.folder)] if source.folder else []
    if request.sized:
        around = glue.for_sizes(request.declared, request.sized)
    elif request.derivatives:
        around = derivative_glue.for_cpu(request, with_prototypes=elsewhere)
    else:
        around = glue.for_cpu(request.declared, with_prototypes=elsewhere)
    ours = [*_common(request), *_CXX, *math.for_kernels(request.math, compiler), *target, *beside]
    if request.sized:  # The general build has run them, and there are no variables to set.
        ours.append("-DJS_SKIP_INITIALIZERS")
    flags = [*ours, *search_flags(request, found), *request.flags]
    if request.derivatives:
        # A tape has one writer, and OpenMP's reductions take only the language's own numbers.
        flags = _without_openmp(flags)
        flags += derivative_glue.flags(request, compiler)
    title = request.declared.title
    return Unit(
        title, compiler, Wrapped(around, source), tuple(flags), _explainer(request, compiler)
    )


def _without_openmp(flags: Sequence[str]) -> list[str]:
    """Apple's compiler takes the flag only after one that passes it on, which must go too."""
    return [
        flag
        for flag, following in zip(flags, [*flags[1:], ""], strict=True)
        if (following if flag in ("-Xpreprocessor", "-Xclang") else flag) != _OPENMP
    ]


def _explainer(request: Request, compiler: Compiler) -> steps.Explain:
    is_lifted = request.derivatives and request.derive is Engine.TEMPLATES
    return functools.partial(derivative_errors.explain if is_lifted else explain, request, compiler)


def _source_unit(
    request: Request, path: Path, language: Language, found: Found, target: Sequence[str]
) -> Unit:
    compiler = find_compiler(language)
    own = [flag for flag in request.flags if _applies(flag, language)]
    if language is Language.FORTRAN:
        # Without -frecursive, large local arrays are static and shared between threads.
        base = ["-frecursive" if request.parallel else "-fautomatic", f"-I{path.parent}"]
        base += [f"-I{folder}" for folder in (*request.include_dirs, *found.include_dirs)]
        if any(flag.startswith("-fcheck=") for flag in own):
            own.append("-fcheck=no-recursion")  # It would count a call that has stopped as running.
    else:
        base = [*(_CXX if language is Language.CXX else ["-fexceptions"])]
        base += search_flags(request, found)
    flags = (*_common(request), *math.for_sources(request.math), *target, *base, *own)
    return Unit(path.name, compiler, path, flags, functools.partial(explain, request, compiler))


def _applies(flag: str, language: Language) -> bool:
    """Whether a user's flag is for this language: each standard belongs to only one."""
    if language is Language.CXX or not flag.startswith(("-std=", "-stdlib=")):
        return True
    return "++" not in flag and language is Language.C


def _link(request: Request, compiler: Compiler, found: Found, relocatable: bool) -> Link:
    # Clang leaves a sanitizer's own symbols for the program to define.
    sanitized = any(flag.startswith("-fsanitize") for flag in (*compiler.command, *request.flags))
    folders = [*map(str, request.library_dirs), *map(os.path.abspath, values(request.flags, "-L"))]
    libraries = []
    for file in found.files:
        # A library with no soname is recorded as it is named here. Its full path tells it from
        # another of the same name in this process, but holds on no other machine.
        libraries += system.link_by_name(file) if relocatable else [file]
    # Flags come before our object, where the linker would find no use for a library.
    libraries += [f"-l{name}" for name in values(request.flags, "-l")]
    libraries += [flag for flag in request.flags if flag.endswith(".a") and os.path.isfile(flag)]
    arguments = [
        *system.link_options(dict.fromkeys([*found.run_path, *folders]), allow_undefined=sanitized),
        *(f"-L{folder}" for folder in request.library_dirs),
        *system.in_any_order([*libraries, *found.link_flags]),
    ]
    inputs = [*found.files, *_files_in(request.flags, folders)]
    return Link(
        request.declared.title,
        compiler,
        (*found.compile_flags, *request.flags),
        tuple(arguments),
        tuple(inputs),
        _explainer(request, compiler),
    )


def _files_in(flags: Sequence[str], folders: Sequence[str]) -> list[str]:
    """The files that flags name, or reach by -l in `folders`. Changing one rebuilds."""
    words = [word for flag in flags for word in (flag.split(",") if flag[:4] == "-Wl," else [flag])]
    for name in list(values(words, "-l")):
        files = system.files_of_link_flag(name)
        words += [os.path.join(folder, file) for folder in folders for file in files]
    return [os.path.abspath(word) for word in words if os.path.isfile(word)]
