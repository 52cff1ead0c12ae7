"""Warns when a C++ function has its signature's parameter names in another order.

Parameters are matched by position, so such a function compiles and gives wrong numbers. A compiler
does not tell the names, so this reads them from the text, and is silent where that leaves a doubt.
"""

import contextlib
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxsplice._build import text
from jaxsplice._build.compile import expansion, fortran, glue, outline
from jaxsplice._build.compile.outline import Function
from jaxsplice._build.declarations import Declarations
from jaxsplice._build.source import read_source
from jaxsplice._errors import BuildError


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
        if _is_swapped(each.names, members):
            warnings.warn(
                f"{each.title}: the C++ class has the members ({', '.join(members)}), but the"
                f" signature has ({', '.join(each.names)}). With no constructor they are matched by"
                f" position, so put both in one order ({each.text})",
                RuntimeWarning,
                stacklevel=4,
            )
    others = {each.name: outline.pointed_at(whole, each.name) for each in wanted}
    names = {outline.CALL_OPERATOR, *others}.union(*others.values())
    # Telling scopes apart is slow, and is needed only if some list of names is out of order.
    lists = list(outline.parameter_lists(whole, names))
    suspects = [
        each
        for each in wanted
        for callees in [{each.name, outline.CALL_OPERATOR, *others[each.name]}]
        if any(name in callees and _is_swapped(each.names, own) for name, own in lists)
    ]
    if not suspects:
        return
    functions = [found for code in codes for found in outline.functions(code, names)]
    for each in suspects:
        meant = _meant(each, functions, whole)
        if each.may_return and not meant:
            types = frozenset(listed[:-1] for listed in each.types)
            each = replace(each, count=each.count - 1, types=types)
            meant = _meant(each, functions, whole)
        if found := _swapped(each, meant):
            warnings.warn(
                f"{each.title}: the C++ function names its parameters ({', '.join(found)}), but the"
                f" signature has ({', '.join(each.names)}). They are matched by position, so put"
                f" both in one order ({each.text})",
                RuntimeWarning,
                stacklevel=4,
            )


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


def _is_swapped(wanted: Sequence[str], found: Sequence[str]) -> bool:
    """Whether the names that both have stand in different orders."""
    places = [wanted.index(name) for name in found if name in wanted]
    return places != sorted(places)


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
    swapped = [each for each in functions if _is_swapped(wanted.names, each.names[own])]
    exact = [each for each in functions if each.types in wanted.types and not each.conditional]
    sure = [each for each in swapped if each in exact and each.defined]
    if not sure and len(swapped) == len(functions):
        sure = swapped
    return tuple(name or "_" for name in sure[0].names[own]) if sure else ()
