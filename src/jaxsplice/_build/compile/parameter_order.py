"""Warns when a C++ or Fortran function has its signature's parameter names in another order.

A compiler does not tell the names, so this reads them from the text, and is silent where that
leaves a doubt.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxsplice._build import text
from jaxsplice._build.compile import expansion, fortran, glue, outline
from jaxsplice._build.compile.outline import Function
from jaxsplice._build.declarations import Declarations
from jaxsplice._build.source import read_source
from jaxsplice._errors import BuildError
from jaxsplice._signature.order import is_swapped, warn_of_swap


@dataclass(frozen=True)
class _Wanted:
    """A function, method or constructor, as its signature has it."""

    title: str
    text: str
    name: str
    owner: str | None
    names: tuple[str, ...]  # Those of its arguments and statics, or else of its named results.
    count: int  # How many parameters it has, with its results.
    types: frozenset[tuple[str, ...]]  # Those of its parameters, in each variant.
    namespace: tuple[str, ...] = ()
    may_return: bool = False
    start: int = 0  # How many parameters come before those of the `names`.

    def warn(self, lead: str, found: Sequence[str]) -> None:
        warn_of_swap(self.title, self.text, self.names, found, lead, stacklevel=5)


def _wanted(declared: Declarations) -> Iterator[_Wanted]:
    for kernel in declared.kernels + declared.values:
        names = (*(a.name for a in kernel.parameters), *(s.name for s in kernel.keywords))
        owner = kernel.name if kernel in declared.values else kernel.owner
        listed = [glue.written(kernel, variant) for variant in kernel.variants()]
        types = frozenset(tuple(outline.bare_type(p.declared) for p in each) for each in listed)
        wanted = _Wanted(
            kernel.title,
            kernel.text,
            kernel.name,
            owner,
            names,
            len(listed[0]),
            types,
            kernel.namespace,
            kernel.may_return,
        )
        yield wanted
        # Results are compared apart, since one may have the name of an argument.
        if named := kernel.named_results:
            pairs = zip(named.fields, kernel.results, strict=True)
            fresh = tuple(field for field, result in pairs if result.in_place is None)
            yield replace(wanted, names=fresh, start=len(names))
    for each in declared.classes:
        names = tuple(static.name for static in each.statics)
        yield _Wanted(each.name, each.text, each.name, each.name, names, len(names), frozenset())


def warn_if_swapped(declared: Declarations, source: str, files: Sequence[str | Path]) -> None:
    """`files` are the user's headers and further sources."""
    wanted = [each for each in _wanted(declared) if len(each.names) > 1]
    if not wanted:
        return
    codes = _codes(wanted, source, files)
    macros = expansion.sure_macros(codes)
    codes = [outline.with_plain_names(expansion.expanded(each, macros)) for each in codes]
    whole = "\n".join(codes)
    # The glue follows the source, so a macro may give it another name to call.
    wanted = [replace(each, name=expansion.expanded(each.name, macros)) for each in wanted]
    wanted = [each for each in wanted if each.name.isidentifier()]
    for each in wanted:
        members = outline.aggregate_members(whole, each.name) if each.name == each.owner else []
        if is_swapped(each.names, members):
            each.warn("the C++ class has no constructor, and the members", members)
    others = {each.name: outline.pointed_at(whole, each.name) for each in wanted}
    names = {outline.CALL_OPERATOR, *others}.union(*others.values())
    # Telling scopes apart is slow, and is needed only if some list of names is out of order.
    lists = list(outline.parameter_lists(whole, names))
    suspects = [
        each
        for each in wanted
        for callees in [{each.name, outline.CALL_OPERATOR, *others[each.name]}]
        if any(name in callees and is_swapped(each.names, own) for name, own in lists)
    ]
    in_fortran = _swapped_in_fortran(wanted, files)
    if not suspects and not in_fortran:
        return
    functions = [found for code in codes for found in outline.functions(code, names)]
    for each in dict.fromkeys([*suspects, *in_fortran]):
        meant = _meant(each, functions, whole)
        called = each
        if each.may_return and not meant:
            types = frozenset(listed[:-1] for listed in each.types)
            called = replace(each, count=each.count - 1, types=types)
            meant = _meant(called, functions, whole)
        if found := _swapped(called, meant):
            each.warn("the C++ function names its parameters", found)
        # A C++ function of the same name is a wrapper, and passes them on as it likes.
        elif each in in_fortran and meant and not any(function.defined for function in meant):
            each.warn("the Fortran procedure names its parameters", in_fortran[each])


def _swapped_in_fortran(
    wanted: Sequence[_Wanted], files: Sequence[str | Path]
) -> dict[_Wanted, list[str]]:
    """The names of each function whose symbol is a Fortran procedure that is out of order."""
    paths = [path for path in map(Path, files) if path.suffix in fortran.SUFFIXES]
    procedures = [each for path in paths for each in fortran.procedures(path)]
    swapped = {}
    for each in wanted:
        # Fortran has one case. A name that the signature has in two stands for neither.
        lower = [name.lower() for name in each.names]
        spelled = {name.lower(): name for name in each.names if lower.count(name.lower()) == 1}
        lists = [
            [spelled.get(name, name) for name in own]
            for procedure in procedures
            if procedure.symbol == each.name and each.owner is None
            if len(procedure.names) in (each.count, each.count - each.may_return)
            for own in [procedure.names[each.start : each.start + len(each.names)]]
        ]
        if lists and all(is_swapped([*spelled.values()], own) for own in lists):
            swapped[each] = lists[0]
    return swapped


def _codes(wanted: Sequence[_Wanted], source: str, files: Sequence[str | Path]) -> list[str]:
    """The code of the source, and of the files that have a wanted name or one of its macros."""
    names = {name for each in wanted for name in (each.name, each.owner or each.name)}
    mentions, used = re.compile(rf"\b(?:{'|'.join(names)})\b"), set(re.findall(r"\w+", source))
    texts = []
    for path in map(Path, files):
        if path.suffix not in fortran.SUFFIXES:
            with contextlib.suppress(BuildError):
                texts.append(read_source(path).text)
    chosen = (x for x in texts if mentions.search(x) or used.intersection(expansion.defined_in(x)))
    return [text.code(each) for each in (source, *chosen)]


def _meant(wanted: _Wanted, functions: Sequence[Function], code: str) -> list[Function]:
    """The functions that the glue may call, with only the parameters that the signature gives."""
    if re.search(rf"#\s*define\s+{wanted.name}\b", code):
        return []
    named = [each for each in functions if each.name == wanted.name]
    free = [each for each in named if tuple(each.scope) == wanted.namespace]
    if wanted.owner is None:
        used = re.findall(
            rf"\busing\s+(?:namespace\s[\w:\s]*?(\w+)|[\w:]*?(\w+)::{wanted.name})\s*;", code
        )
        spaces = {name for pair in used for name in pair}
        targets = outline.pointed_at(code, wanted.name)
        classes = outline.classes_of(code, wanted.name)
        operators = [each for each in functions if each.name == outline.CALL_OPERATOR]
        choices = [
            free,
            [each for each in named if each.scope and each.scope[-1] in spaces],
            [each for each in functions if each.name in targets],
            [each for each in operators if each.scope and each.scope[-1] in classes],
        ]
    else:
        adapters = [each.without_first() for each in free if each.takes_first(wanted.owner)]
        members = [each for each in named if each.scope[-1:] == (wanted.owner,)]
        related = outline.related_classes(code, wanted.owner)
        inherited = [each for each in named if each.scope and each.scope[-1] in related]
        own = [each for each in members if len(each.scope) == 1]
        choices = [adapters, own, members, inherited]
    for choice in choices:
        plain = [each.without_first() if each.takes_first("Context") else each for each in choice]
        if fitting := [each for each in plain if each.required <= wanted.count <= len(each.names)]:
            # The names of a definition are those that its body uses.
            defined = [each for each in fitting if each.defined]
            bodies = {each.types for each in defined}
            return defined + [e for e in fitting if not e.defined and e.types not in bodies]
    return []


def _swapped(wanted: _Wanted, functions: Sequence[Function]) -> tuple[str, ...]:
    """The names of a function that is surely called and surely out of order, or nothing."""
    own = slice(wanted.start, wanted.start + len(wanted.names))
    swapped = [each for each in functions if is_swapped(wanted.names, each.names[own])]
    exact = [each for each in functions if each.types in wanted.types and not each.conditional]
    sure = [each for each in swapped if each in exact and each.defined]
    if not sure and len(swapped) == len(functions):
        sure = swapped
    return tuple(name or "_" for name in sure[0].names[own]) if sure else ()
