"""Keeps Enzyme from a short cut that is wrong for a running maximum, choice or quotient.

Where a loop carries `p = c ? x : p` or `p /= x`, Enzyme's reverse pass looks only at the last `p`.
That loses every use of `p` inside the loop. So `p` is first multiplied by a one that Enzyme cannot
see, which is made from the zero of aliases.py.
"""

import re
from collections.abc import Iterator

from jaxsplice._build.enzyme import code
from jaxsplice._build.enzyme.code import LOCAL, Function, Instruction

_CARRIED = re.compile(r"phi (?:[a-z]+ )*?(float|double|x86_fp80|fp128) \[")
_INCOMING = re.compile(rf"\[ ({LOCAL}), ({LOCAL}) \]")


def may_be_cut_short(listing: str) -> bool:
    return any(any(_steps(function)) for function in code.given_to_enzyme(listing))


def is_cut_short(listing: str) -> bool:
    """Whether one is left that has no other use, as Enzyme requires. Enzyme's own code may be."""
    return any(
        all(user is step or user.opcode == "fcmp" for user in function.users[carried.name])
        for function in code.given_to_enzyme(listing)
        for carried, step in _steps(function)
    )


def hidden(text: str) -> str:
    """Edits code that is optimised, and that Enzyme has yet to see."""
    return code.FUNCTION.sub(lambda each: _hidden(Function(each[1], each[0])), text)


def _hidden(function: Function) -> str:
    lines = function.text.split("\n")
    for carried, step in _steps(function):
        stem, kind = f"%js.running.{carried.line}", _CARRIED.findall(carried.text)[0]
        used = re.compile(rf"(?<= ){re.escape(carried.name)}(?=,|$)", re.MULTILINE)
        lines[step.line] = (
            f"  {stem}.zero = call i64 @js_enzyme_zero()\n"
            f"  {stem}.count = add i64 {stem}.zero, 1\n"
            f"  {stem}.one = sitofp i64 {stem}.count to {kind}\n"
            f"  {stem} = fmul {kind} {stem}.one, {carried.name}\n"
        ) + used.sub(stem, lines[step.line])
    return "\n".join(lines)


def _steps(function: Function) -> Iterator[tuple[Instruction, Instruction]]:
    """Each such `phi`, with the instruction that gives its next value, if the loop uses that."""
    for carried in function.instructions:
        if not _CARRIED.match(carried.text):
            continue
        for value, latch in dict(_INCOMING.findall(carried.text)).items():
            step = function.definition(value)
            if step.opcode in ("select", "fdiv") and carried.name in step.operands:
                loop = function.loop(carried.block, latch)
                others = (each for each in function.users[value] if each is not carried)
                if any(each.block in loop and each.opcode != "fcmp" for each in others):
                    yield carried, step
                    break
