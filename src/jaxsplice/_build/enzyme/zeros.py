"""Makes zero times anything zero, in the products that Enzyme writes and does not guard.

A value that is not used has an adjoint of zero, and its slope may be NaN. Enzyme tests for that in
its rules for `*`, `/` and `pow`, but not in those for `sqrt`, `exp` and most other functions. Its
own arithmetic is told from the user's by the flag `fast`.
"""

import functools
import re

from jaxsplice._build.enzyme import code
from jaxsplice._build.enzyme.code import LOCAL, Function, Instruction

_VALUE = rf"(?:{LOCAL}|[\w.+-]+)"
_PRODUCT = re.compile(rf"f(mul|div) fast (\w+) ({_VALUE}), ({_VALUE})")
_LINE = re.compile(rf"^  ({LOCAL}) = f(?:mul|div) fast .*", re.MULTILINE)
_IS_ZERO = re.compile(rf"fcmp [a-z ]*oeq \w+ ({LOCAL}), 0\.0+e\+00")


def guarded(text: str, *, has_reverse: bool) -> str:
    # The rule for `sqrt` has this test, to give it a slope of 0 at 0 and at NaN.
    text = re.sub(r"(= fcmp fast )ueq(?= \w+ \S+, 0\.0+e\+00)", r"\1false", text)
    return code.FUNCTION.sub(lambda each: _guarded(Function(each[1], each[0]), has_reverse), text)


def _guarded(function: Function, has_reverse: bool) -> str:
    def rewrite(line: re.Match[str]) -> str:
        product = function.definitions[line[1]]
        if not (match := _PRODUCT.match(product.text)):
            return line[0]
        tested = _to_test(function, product, has_reverse)
        kind, stem = match[2], f"%js.zero.{line.start()}"
        lines, value = [f"  {stem} = {product.text}"], stem
        for number, factor in enumerate(tested, 1):
            test = f"{stem}.is{number}"
            result = product.name if number == len(tested) else f"{stem}.{number}"
            lines.append(f"  {test} = fcmp oeq {kind} {factor}, 0.000000e+00")
            lines.append(f"  {result} = select i1 {test}, {kind} 0.000000e+00, {kind} {value}")
            value = result
        return "\n".join(lines) if tested else line[0]

    return _LINE.sub(rewrite, function.text)


def _to_test(function: Function, product: Instruction, has_reverse: bool) -> list[str]:
    """The factors that are to make the product zero."""
    factors = product.operands
    if product.opcode == "fdiv":
        if len(factors) < 2 or not (has_reverse or _is_root(function, factors[1])):
            return []
        factors = [_without_cube_root(function, factors[0])]
    elif len(factors) < 2:
        return []
    elif any(_has_power(function, each) for each in factors):
        return factors  # The slope of pow(0, 0) is written as 0 * pow(0, -1).
    elif not (has_reverse and _may_be_in_rule(function, product)):
        return []
    is_guarded = any(_is_guarded(function, product.name, each) for each in factors)
    return [] if is_guarded else list(dict.fromkeys(factors))


def _may_be_in_rule(function: Function, product: Instruction) -> bool:
    """Whether it may be part of a function's rule. To guard the rest would slow higher orders."""
    is_divided = any(each.opcode == "fdiv" for each in function.users[product.name])
    is_slope = any(_is_slope(function, each) for each in product.operands)
    return is_divided or is_slope or _has_fma(function)


def _is_slope(function: Function, value: str, depth: int = 3) -> bool:
    made = function.definition(value)
    if made.opcode in ("call", "extractvalue") or made.text.startswith("fdiv fast"):
        return True
    is_step = made.opcode in ("phi", "select", "fneg", "fpext", "fptrunc") or " fast " in made.text
    return is_step and depth > 0 and any(_is_slope(function, v, depth - 1) for v in made.operands)


@functools.lru_cache(maxsize=1)
def _has_fma(function: Function) -> bool:
    return "@llvm.fm" in function.text


def _calls(function: Function, value: str, names: str) -> bool:
    return bool(
        re.match(rf"call [^@]*@(llvm\.)?({names})[fl]?[.(]", function.definition(value).text)
    )


def _is_root(function: Function, value: str) -> bool:
    """Whether it is a root, or a multiple of one."""
    made = function.definition(value)
    parts = made.operands if made.text.startswith(("fmul fast", "fadd fast")) else [value]
    return any(_calls(function, each, "sqrt|hypot|cabs") for each in parts)


def _without_cube_root(function: Function, numerator: str) -> str:
    """The slope of `cbrt` is written as cbrt(x) / 3x, which at 0 is not 0."""
    made = function.definition(numerator)
    others = [each for each in made.operands if not _calls(function, each, "cbrt")]
    return (
        others[0] if made.opcode == "fmul" and 0 < len(others) < len(made.operands) else numerator
    )


def _has_power(function: Function, value: str) -> bool:
    """Whether it is a power, or one times something: the optimiser may regroup a product."""
    made = function.definition(value)
    parts = made.operands if made.text.startswith("fmul fast") else [value]
    return any(_calls(function, each, "pow") for each in parts)


def _is_guarded(function: Function, value: str, factor: str, depth: int = 2) -> bool:
    """Whether `value` is always passed over where `factor` is zero."""

    def passes_over(user: Instruction) -> bool:
        if user.opcode in ("fadd", "fsub", "fneg"):
            return depth > 0 and _is_guarded(function, user.name, factor, depth - 1)
        if user.opcode != "select" or value in user.operands[:-1]:
            return False
        test = _IS_ZERO.match(function.definition(user.operands[0]).text)
        return test is not None and test[1] == factor

    return all(map(passes_over, function.users.get(value, [])))
