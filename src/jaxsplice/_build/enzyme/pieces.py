"""Finds, in Enzyme's listing, floating-point numbers that are moved as bytes or integers.

Enzyme takes a byte to be an integer, which has no derivative, and may take a small struct to be a
pointer. It does not say that it drops a derivative.
"""

import re
from collections import defaultdict

from jaxsplice._build.enzyme import code
from jaxsplice._build.enzyme.code import LOCAL, Function, Instruction

_BYTE = re.compile(rf"load (?:volatile )?i8, ptr ({LOCAL})")
_FLOAT = re.compile(
    rf"(?:load|store) (?:volatile )?(?:float|double|x86_fp80|fp128)\b.*?, ptr ({LOCAL})"
)
_OFFSET = re.compile(rf"getelementptr [a-z ]*i8, ptr ({LOCAL}), i\d+ ({LOCAL}|-?\d+)")
_SHADOW = re.compile(r"""%"([^"']*)'(?:mi|ipa|ipl)?\d*\"""")
_ROLE = re.compile(r"^(preprocess_|augmented_|fwddiffe|diffe)+|\.\d+$")
_SHADOWED_INTEGER = re.compile(r"""i64 [^%,]*%([\w.$-]+), i64 [^%,]*%"\1'""")
_PASSES_BITS = ("phi", "select", "freeze", "xor", "or", "shl", "lshr", "zext", "trunc")
_SMALLEST_FLOAT = 4


def moves_floats(listing: str) -> bool:
    functions = list(code.functions(listing))
    given = [each for each in functions if each.is_given_to_enzyme]
    if any(_splits_float(each) for each in given if "bitcast" in each.text):
        return True
    for function in (each for each in given if _BYTE.search(each.text)):
        name = _ROLE.sub("", function.name)
        moving = {
            f"%{pointer}"
            for each in functions
            if _ROLE.sub("", each.name) == name
            for pointer in _SHADOW.findall(each.text)
        }
        if any(_may_move(function, pointer, moving) for pointer in _copied_runs(function)):
            return True
    return False


def passes_floats_as_pointer(listing: str) -> bool:
    """Whether a reverse pass takes a shadow for a struct of floats, and so returns no adjoint."""
    shadowed = defaultdict(set)
    for each in code.functions(listing):
        if each.name.startswith("diffe"):
            head = each.text.partition("\n")[0]
            shadowed[_ROLE.sub("", each.name)].update(_SHADOWED_INTEGER.findall(head))
    return any(
        _is_read_as_float(function, f"%{parameter}")
        for function in code.given_to_enzyme(listing)
        for parameter in shadowed[_ROLE.sub("", function.name)]
    )


def _is_read_as_float(function: Function, integer: str) -> bool:
    floats = {it for each in _FLOAT.findall(function.text) for it in function.origins(each)}
    return any(
        re.match(r"bitcast .* to (<2 x )?(float|double)", each.text)
        or (each.opcode == "store" and floats & function.origins(each.operands[-1]))
        for each in function.users_through(integer, _PASSES_BITS)
    )


def _splits_float(function: Function) -> bool:
    """Whether parts of a float's bits are stored, as when the optimiser has merged their loads."""
    for each in function.instructions:
        if re.match(r"bitcast (float|double) \S+ to i\d", each.text):
            users = function.users[each.name]
            words = [each, *(user for user in users if user.opcode == "lshr")]
            parts = [
                it for word in words for it in function.users[word.name] if it.opcode == "trunc"
            ]
            if sum(_is_stored(function, part) for part in parts) > 1:
                return True
    return False


def _copied_runs(function: Function) -> list[str]:
    """Pointers to bytes that are stored elsewhere, and their neighbours too, unlike a flag."""
    found = []
    offsets = defaultdict(set)
    for each in function.instructions:
        if (load := _BYTE.match(each.text)) and _is_stored(function, each):
            step = _OFFSET.match(function.definition(load[1]).text)
            base, offset = step.groups() if step else (load[1], "0")
            if not offset.startswith("%"):
                offsets[base].add(int(offset))
            if _steps_by_bytes(function, load[1]):
                found.append(base)
    for base, known in offsets.items():
        if any(known.issuperset(range(first, first + _SMALLEST_FLOAT)) for first in known):
            found.append(base)
    return found


def _is_stored(function: Function, piece: Instruction) -> bool:
    return any(each.opcode == "store" for each in function.users_through(piece.name, _PASSES_BITS))


def _steps_by_bytes(function: Function, pointer: str) -> bool:
    made = function.definition(pointer)
    if made.opcode == "phi":
        steps = (_OFFSET.match(function.definition(each).text) for each in made.operands)
        return any(step and step[2] in ("1", "-1") for step in steps)
    if not (step := _OFFSET.match(made.text)):
        return False
    if not step[2].startswith("%"):
        return _steps_by_bytes(function, step[1])
    return not re.match(r"(shl|mul) .*, -?([2-9]|\d\d+)$", function.definition(step[2]).text)


def _may_move(function: Function, pointer: str, moving: set[str]) -> bool:
    """Whether its memory has a derivative, is reached from such memory, or holds floats."""
    origins = function.origins(pointer)
    if any(origins & function.origins(each) for each in _FLOAT.findall(function.text)):
        return True

    def holders(value: str) -> set[str]:
        made = function.definition(value)
        return (
            function.origins(made.operands[0]) if made.opcode == "load" and made.operands else set()
        )

    return not moving.isdisjoint(code.closure(origins, holders))
