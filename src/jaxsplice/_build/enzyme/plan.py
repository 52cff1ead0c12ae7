"""Carries a request for derivatives through Enzyme to a library file."""

import dataclasses
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxsplice._build.cache.store import Product
from jaxsplice._build.compile import fortran, plan, steps
from jaxsplice._build.compile.diagnose import explain
from jaxsplice._build.compile.headers import INCLUDE
from jaxsplice._build.compile.search import Found, find_libraries
from jaxsplice._build.compile.steps import Unit, Wrapped
from jaxsplice._build.compile.toolchain import find_compiler
from jaxsplice._build.enzyme import diagnose, exits, flags, glue
from jaxsplice._build.enzyme.precautions import Needed, Precaution
from jaxsplice._build.enzyme.tools import HOME, Assembler, Clang, Enzyme
from jaxsplice._build.flags import for_toolchain, uses_openmp
from jaxsplice._build.request import Math, Request
from jaxsplice._errors import BuildError
from jaxsplice._os import system
from jaxsplice._signature.derivative import Mode

_OURS = HOME / "js_enzyme"


def build(request: Request, target: Sequence[str], *, relocatable: bool = False) -> plan.Built:
    """Builds `request.derivatives`, or finds them in the cache. The rest is as in `plan.build`."""
    compiler = find_compiler()
    found = find_libraries(request.libraries, request.library_dirs, compiler)
    job = _Job(request, found)
    if uses_openmp([*compiler.command, *request.flags, *found.compile_flags]):
        raise BuildError(diagnose.openmp(job.title))
    # Enzyme cannot see into Fortran, but the function may call it with values that do not move.
    unseen = tuple(path for path in request.sources if path.suffix in fortran.SUFFIXES)
    support = job.support_unit()
    with ThreadPoolExecutor(system.usable_cores()) as pool:
        pool.submit(steps.compile_object, support)  # The link finds it in the cache.
        text = _differentiate(job, [path for path in request.sources if path not in unseen], pool)

    assembler = Assembler(compiler.command, job.title)
    cpu = flags.cpu([*target, *request.flags])
    unit = Unit(job.title, assembler, text.path, (cpu,), str, lists_files=False, maps_paths=False)
    rest = dataclasses.replace(request, sources=unseen)
    return plan.link_units(rest, [unit, support], found, target, relocatable)


def _differentiate(job: "_Job", sources: Sequence[Path], pool: ThreadPoolExecutor) -> Product:
    while True:
        others = list(pool.map(steps.compile_object, map(job.source_unit, sources)))
        # Linking drops their marks.
        if any(exits.are_called(each.path.read_text("latin-1")) for each in others):
            job = dataclasses.replace(job, taken=job.taken | Precaution.EDIT_FIRST)
        try:
            return steps.compile_object(job.main_unit(others))
        except Needed as needed:
            job = dataclasses.replace(job, taken=job.taken | needed.precautions)


@dataclasses.dataclass(frozen=True)
class _Job:
    request: Request
    found: Found
    taken: Precaution = Precaution.NONE

    @property
    def title(self) -> str:
        return ", ".join(dict.fromkeys(each.function.title for each in self.request.derivatives))

    @property
    def _clang(self) -> Clang:
        return Clang(find_compiler().command, self.title, for_toolchain(self.request.flags))

    def _unit(self, title: str, tool: Clang, code: Wrapped | Path, options: Sequence[str]) -> Unit:
        failure = functools.partial(explain, self.request, tool)
        return Unit(title, tool, code, tuple(options), failure, maps_paths=False)

    def _flags(self, *, is_c: bool) -> list[str]:
        given = [*plan.search_flags(self.request, self.found), *self.request.flags]
        return [
            *(flags.C if is_c else flags.CXX),
            *("-include", str(_OURS / "exits.h")),
            *flags.MATH[self.request.math],
            *flags.translated(given, is_c=is_c),
            *["-DJS_ENZYME_RELEASE_LATE"] * (Precaution.RELEASE_LATE in self.taken),
            *("-idirafter", str(HOME)),
        ]

    def support_unit(self) -> Unit:
        """The user's compiler builds it, once for all libraries."""
        compiler, path = find_compiler(), _OURS / "support.cc"
        options = ["-O2", "-fPIC", "-std=c++17", "-fvisibility=hidden", "-isystem", str(INCLUDE)]
        options += for_toolchain(self.request.flags)
        failure = functools.partial(explain, self.request, compiler)
        return Unit(path.name, compiler, path, tuple(options), failure)

    def source_unit(self, path: Path) -> Unit:
        is_c = path.suffix == ".c"
        first = [] if is_c else ["-include", str(_OURS / "prelude.h")]
        return self._unit(path.name, self._clang, path, [*first, *self._flags(is_c=is_c)])

    def main_unit(self, others: Sequence[Product]) -> Unit:
        request, source = self.request, self.request.source
        around = glue.for_derivatives(
            request.declared,
            request.derivatives,
            checks_activity=Precaution.CHECK_ACTIVITY in self.taken,
            with_prototypes=source.is_empty,
        )
        options = ["-iquote", str(source.folder)] if source.folder else []
        options += self._flags(is_c=False)
        options += [word for each in others for word in ("-mlink-bitcode-file", str(each.path))]
        clang = self._clang
        tool = Enzyme(
            clang.command,
            clang.title,
            clang.toolchain_flags,
            taken=self.taken,
            has_reverse=any(each.mode is Mode.REVERSE for each in request.derivatives),
            is_strict=request.math is Math.STRICT,
            has_libraries=bool(request.libraries),
        )
        return self._unit(self.title, tool, Wrapped(around, source), options)
