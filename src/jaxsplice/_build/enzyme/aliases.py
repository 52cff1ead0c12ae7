"""Keeps Enzyme from two false proofs that pointers differ, which make its reverse pass wrong.

The reverse pass reads a value again where Enzyme finds that nothing has overwritten it. But it
compares two addresses within one pass of a loop. So it misses that `v[i] = v[i] * v[i - 1]`
overwrites `v[i - 1]` in the next sweep, and that two arrays which take turns overwrite each other.
The address of each such read is therefore made to depend on a zero that Enzyme cannot see.

Enzyme also loses track of an array in a pointer that is chosen as the code runs. It misses writes
through that pointer, and in a loop it makes the array's adjoint anew and leaves the pointer stale.
It attempts neither for an array that has escaped, so each array is given to a function.

Unrelated arrays can still be told apart. `defined` fills in both functions once Enzyme has run, and
the optimiser then undoes the edits.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

from jaxsplice._build.enzyme import code
from jaxsplice._build.enzyme.code import LOCAL, Function, Instruction

_ACCESS = rf"(?P<before>(?:{{}})ptr [^%@]*)(?P<address>{LOCAL})"
_READ = re.compile(_ACCESS.format(r"load [^@]*?, |call void @llvm\.mem(?:cpy|move)\S*\(.*?, "))
_WRITE = re.compile(_ACCESS.format(r"store .*, |call void @llvm\.mem\w+\.\S*\("))

_HARMLESS = 'nofree nosync nounwind willreturn "enzyme_inactive"'
_DECLARATIONS = f"""
declare "enzyme_type"="{{[-1]:Integer}}" i64 @js_enzyme_zero() speculatable memory(none) {_HARMLESS}
declare void @js_enzyme_escape(ptr) memory(inaccessiblemem: readwrite) {_HARMLESS}
"""
_DEFINITIONS = {
    "zero": "define internal i64 @js_enzyme_zero() { ret i64 0 }",
    "escape": "define internal void @js_enzyme_escape(ptr %array) { ret void }",
}


def may_mislead(listing: str) -> bool:
    """Whether a function that Enzyme was given needs the edits."""
    given = code.given_to_enzyme(listing)
    return any(any(_overwritten(function)) or _has_chosen_pointer(function) for function in given)


def hidden(text: str) -> str:
    """Edits code that is optimised, and that Enzyme has yet to see."""
    edited = code.FUNCTION.sub(lambda each: _hidden(Function(each[1], each[0])), text)
    return edited + _DECLARATIONS


def defined(text: str) -> str:
    declared = r"^declare .*@js_enzyme_(zero|escape)\(.*"
    return re.sub(declared, lambda each: _DEFINITIONS[each[1]], text, flags=re.MULTILINE)


def _accesses(function: Function, kind: re.Pattern[str]) -> list[tuple[Instruction, str]]:
    matches = ((each, kind.match(each.text)) for each in function.instructions)
    return [(each, match["address"]) for each, match in matches if match]


def _overwritten(function: Function) -> Iterator[tuple[Instruction, str, set[str]]]:
    """Each read that writes to its array may follow, with its address and those of the writes.

    Enzyme compares rightly unless a loop computes both addresses.
    """
    writes = defaultdict(list)
    for write, address in _accesses(function, _WRITE):
        if function.is_in_loop(function.definition(address)):
            for array in function.origins(address):
                writes[array].append((address, write.block))
    for read, address in _accesses(function, _READ):
        if function.is_in_loop(function.definition(address)):
            of_array = (write for array in function.origins(address) for write in writes[array])
            following = function.following(read.block)
            if later := {each for each, block in of_array if block in following}:
                yield read, address, later


def _written_arrays(function: Function) -> set[str]:
    """The allocations and parameters that it writes to, if it has a loop."""
    if not any(map(function.is_in_loop, function.instructions)):
        return set()
    written = code.closure((each for _, each in _accesses(function, _WRITE)), function.sources)
    kinds = "alloca", "call", "invoke", ""
    return {each for each in written if function.definition(each).opcode in kinds}


def _has_chosen_pointer(function: Function) -> bool:
    addresses = (each for kind in (_READ, _WRITE) for _, each in _accesses(function, kind))
    pointers = code.closure(addresses, function.sources)
    choices = [each for each in pointers if function.definition(each).opcode in ("phi", "select")]
    return not _written_arrays(function).isdisjoint(code.closure(choices, function.sources))


def _hidden(function: Function) -> str:
    lines = function.text.split("\n")
    for read, address, writes in _overwritten(function):
        lines[read.line] = "\n  ".join(["", *_hidden_read(function, read, address, writes)])
    for array in sorted(_written_arrays(function)):  # The optimiser may yet add choices.
        line = function.first_with(array).line
        lines[line] = f"  call void @js_enzyme_escape(ptr {array})\n{lines[line]}"
    return "\n".join(lines)


def _hidden_read(
    function: Function, read: Instruction, address: str, writes: set[str]
) -> Iterator[str]:
    stem = f"%js.read.{read.line}"
    yield f"{stem}.zero = call i64 @js_enzyme_zero()"
    if len(function.origins(address)) > 1:
        yield f"{stem}.never = icmp ne i64 {stem}.zero, 0"
        for number, other in enumerate(_arrays_of(function, writes, read)):
            yield f"{stem}.{number} = select i1 {stem}.never, ptr {other}, ptr {address}"
            address = f"{stem}.{number}"
    yield f"{stem} = getelementptr inbounds i8, ptr {address}, i64 {stem}.zero"
    moved = _READ.sub(rf"\g<before>{stem}", read.text, count=1)
    yield f"{read.name} = {moved}" if read.name else moved


def _arrays_of(function: Function, writes: set[str], read: Instruction) -> list[str]:
    """For each write that chooses among arrays, pointers into those that exist at the read."""
    found: set[str] = set()
    for write in writes:
        if len(origins := function.origins(write)) > 1:
            sources = code.closure([write], function.sources)
            usable = {each for each in sources if function.is_defined_at(each, read)}
            found |= usable & origins or usable
    return sorted(found)
