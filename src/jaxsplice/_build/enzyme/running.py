"""Keeps Enzyme from a short cut that is wrong for a running maximum, choice or quotient.

Where a loop carries `p = c ? x : p` or `p /= x`, Enzyme's reverse pass looks only at the last `p`.
That loses every use of `p` inside the loop, counts a step twice if an inner loop repeats it, and
overflows where the divisors' product does. So `p` first goes through a step that changes nothing,
which Enzyme cannot tell, as the step depends on the zero of aliases.py.

Every value that a loop carries gets such a step. A branch may become a choice only later, and the
tangent of `fmax(p, x)` or of `c ? x : p + 1` is one.
"""

import re
from collections.abc import Iterator

from jaxsplice._build.enzyme import code
from jaxsplice._build.enzyme.code import LOCAL, Function, Instruction

_FLOATS = "float", "double", "x86_fp80", "fp128"
_INTEGERS = "i32", "i64", "i128"  # A small struct of floats is copied as one.
_PHI = re.compile(rf"phi (?:[a-z]+ )*?({'|'.join(_FLOATS + _INTEGERS)}|<\d+ x \w+>) \[")
_INCOMING = re.compile(rf"\[ ({LOCAL}), ({LOCAL}) \]")
_NAMES = re.compile(rf'{LOCAL}|"[^"]*"')

_CHOICES = "phi", "select"
_COPIES = *_CHOICES, "freeze", "lshr", "trunc"
_MAY_READ_FLOATS = "bitcast", "store", "call", "invoke", "ret"
_WITHOUT_DERIVATIVE = "fcmp", "icmp", "fptosi", "fptoui", "getelementptr"


def may_be_cut_short(listing: str) -> bool:
    return any(any(_steps(function)) for function in code.given_to_enzyme(listing))


def is_cut_short(listing: str) -> bool:
    """Whether the edit has missed one. Enzyme takes the short cut if `p` has no other use."""
    return any(
        not any(_matters(function, each) for each in function.users[carried.name] if each != step)
        for function in code.given_to_enzyme(listing)
        for carried, step in _steps(function)
    )


def hidden(text: str) -> str:
    """Edits code that is optimised, and that Enzyme has yet to see."""
    return code.FUNCTION.sub(lambda each: _hidden(Function(each[1], each[0])), text)


def _hidden(function: Function) -> str:
    carried = {each.name: each for each, _, _ in _carried(function)}
    names = {name: f"%js.running.{each.line}" for name, each in carried.items()}
    lines = _NAMES.sub(lambda each: names.get(each[0], each[0]), function.text).split("\n")
    for name, phi in carried.items():
        lines[phi.line] = lines[phi.line].replace(names[name], name, 1)
        line = function.first_with(name).line
        lines[line] = "\n  ".join(["", *_unchanged(phi, names[name]), lines[line]])
    return "\n".join(lines)


def _unchanged(phi: Instruction, name: str) -> Iterator[str]:
    kind = _PHI.findall(phi.text)[0]
    yield f"{name}.zero = call i64 @js_enzyme_zero()"
    if kind in _FLOATS:  # The optimiser would merge a choice with the loop's own, in a tangent.
        yield f"{name}.count = add i64 {name}.zero, 1"
        yield f"{name}.one = sitofp i64 {name}.count to {kind}"
        yield f"{name} = fmul {kind} {name}.one, {phi.name}"
    else:
        yield f"{name}.always = icmp eq i64 {name}.zero, 0"
        yield f"{name} = select i1 {name}.always, {kind} {phi.name}, {kind} zeroinitializer"


def _carried(function: Function) -> Iterator[tuple[Instruction, str, set[str]]]:
    """Each `phi` that may carry floats round a loop, with its next value and the loop's blocks."""
    for phi in function.instructions:
        if match := _PHI.match(phi.text):
            for value, latch in _INCOMING.findall(phi.text):
                has_floats = match[1] not in _INTEGERS or _may_hold_floats(function, phi, value)
                if has_floats and (loop := function.loop(phi.block, latch)):
                    yield phi, value, loop


def _may_hold_floats(function: Function, phi: Instruction, following: str) -> bool:
    """Whether an integer is sometimes kept as it is, and may then be read as floats."""
    choices = function.users_through(phi.name, _CHOICES)
    if not any(each.name == following and each.opcode in _CHOICES for each in choices):
        return False
    users = function.users_through(phi.name, _COPIES)
    return any(each.opcode in _MAY_READ_FLOATS for each in users)


def _steps(function: Function) -> Iterator[tuple[Instruction, Instruction]]:
    """Each `p` for which the short cut may be wrong, with what gives its next value."""
    for phi, value, loop in _carried(function):
        step = function.definition(value)
        if phi.name in step.operands and (
            step.opcode == "fdiv"
            or (step.opcode == "select" and not _is_plain(function, phi, step, loop))
        ):
            yield phi, step


def _is_plain(function: Function, phi: Instruction, step: Instruction, loop: set[str]) -> bool:
    """Whether a choice is made once in each pass, and only compared until the loop ends."""
    users = (each for each in function.users[step.name] if each != phi and each.block in loop)
    is_repeated = any(
        step.block in function.loop(header, latch)
        for header in loop - {phi.block}
        for latch in function.predecessors[header]
    )
    return not is_repeated and all(each.opcode in _WITHOUT_DERIVATIVE for each in users)


def _matters(function: Function, use: Instruction) -> bool:
    """Whether a use leads to a store, a call or the result, other than by a comparison."""

    def passed_on(users: list[Instruction]) -> Iterator[str]:
        return (each.name for each in users if each.opcode not in _WITHOUT_DERIVATIVE)

    # A store, a return and a call with no result have the empty name.
    return "" in code.closure(passed_on([use]), lambda each: passed_on(function.users[each]))
