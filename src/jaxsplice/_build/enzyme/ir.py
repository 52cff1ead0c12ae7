"""Edits the text that Enzyme writes, so that llvmlite can read it and it suits a kernel."""

import re
import struct
from fractions import Fraction

_QUOTED = r'"[^"]*"'
_NUMBER = r"(?<![\w.%@$#!-])(?:f0x[0-9A-F]+|[+-](?:inf|qnan)|-?\d+\.\d+(?:e[+-]\d+)?)(?![\w.])"
_TOKENS = re.compile(rf"{_QUOTED}|(?<![\w.%@$-])(?:float|double|x86_fp80|fp128)\b|{_NUMBER}")
_ACCESS = re.compile(r"^  (.* = load|store|.*call void @llvm\.mem\S*) .*", re.MULTILINE)
_WIDELY_ALIGNED = re.compile(r" align (32|64|\d{3,})\b")

# The bits after the point, and those of the significand that are stored.
_LONG_DOUBLES = {"x86_fp80": (63, 64), "fp128": (112, 112)}

_DECLARATIONS = """
declare noalias nonnull ptr @js_enzyme_cache(i64)
declare noalias ptr @js_enzyme_grow_cache(ptr, i64)
declare i32 @js_enzyme_refuse(ptr)
"""
_HEAP = {
    "malloc": "malloc",
    "calloc": "calloc",
    "_Znwm": "new",
    "_Znam": "new_array",
    "_ZdlPv": "delete",
    "_ZdaPv": "delete_array",
    "_ZdlPvm": "delete_sized",
    "_ZdaPvm": "delete_sized_array",
}


def embedded_bitcode(text: str) -> bytes:
    """The module as it was before any pass, which `-fembed-bitcode` leaves in a variable."""
    match = re.search(r'^@llvm\.embedded\.module = [^"\n]*c"([^"]*)"', text, re.MULTILINE)
    assert match is not None
    escape = re.compile(rb"\\(\\|[0-9A-F]{2})")
    return escape.sub(
        lambda each: each[1] if each[1] == b"\\" else bytes.fromhex(each[1].decode()),
        match[1].encode(),
    )


def for_llvmlite(text: str, *, is_strict: bool, has_libraries: bool) -> str:
    """`is_strict` forbids regrouping a derivative's sums and products."""
    text = _with_our_memory(_without_promises(text, is_strict), has_libraries)
    return downgraded(_linkable(text))


def _lines(pattern: str, replacement: str, text: str) -> str:
    return re.sub(pattern, replacement, text, flags=re.MULTILINE)


def _sub(pattern: str, replacement: str, text: str) -> str:
    """Replaces outside strings and quoted names."""
    either = re.compile(rf"(?P<wanted>{pattern})|{_QUOTED}", re.MULTILINE)
    return either.sub(lambda m: m[0] if m["wanted"] is None else m.expand(replacement), text)


def _without_promises(text: str, is_strict: bool) -> str:
    # Enzyme marks its arithmetic `fast`, under which a NaN or an infinity is undefined behaviour.
    text = _sub(r" fast(?= )", "" if is_strict else " reassoc nsz arcp contract", text)
    text = _sub(r" (nnan|ninf)(?= )", "", text)
    # It takes an array that it keeps whole to be aligned to its own size, as malloc's is not.
    text = _ACCESS.sub(lambda line: _WIDELY_ALIGNED.sub(" align 16", line[0]), text)
    # It also takes its code to throw nothing, but the user's may, and so may the arena.
    unwanted = r' (nounwind|noimplicitfloat)| "(target|tune)-(cpu|features)"="[^"]*"'
    text = re.sub(
        r"^attributes #.*", lambda line: re.sub(unwanted, "", line[0]), text, flags=re.MULTILINE
    )
    return _lines(r"^(attributes #\d+ = \{) \}", r'\1 "js" }', text)


def _with_our_memory(text: str, has_libraries: bool) -> str:
    """Sends calls to the functions of support.cc."""
    text = _sub(r"@malloc(?=\(.*!enzyme_cache_alloc)", "@js_enzyme_cache", text)
    # Clang marks the arguments of the user's calls, and Enzyme does not mark its own.
    text = _sub(r"(?P<call>call ptr )@realloc(?!.*noundef)", r"\g<call>@js_enzyme_grow_cache", text)
    text = _sub(r"@puts(?=\(.*\n.*call void @exit\(i32 1\))", "@js_enzyme_refuse", text)
    text += _DECLARATIONS
    renamed = {"free": "free", "realloc": "realloc"}
    # What a failed item holds is freed, unless a library may have taken it over.
    if not has_libraries:
        renamed |= _HEAP
    for name, ours in renamed.items():
        if re.search(rf"^declare .*@{name}\(", text, re.MULTILINE):
            text = _sub(rf"@{name}(?![\w.$])", f"@js_enzyme_{ours}", text)
    return text


def _linkable(text: str) -> str:
    """Exports the entry points, and defines what Enzyme was not to see into."""
    text = _lines(r"^define internal ([^@\n]*@js_derivative_\d+\()", r"define \1", text)
    # The prefix \01 leaves the symbol as it is, and avoids a second declaration of Enzyme's `exit`.
    text = _sub(r"@js_libc_(?P<name>\w+)", r'@"\\01\g<name>"', text)
    # A stand-in of exits.h is left if its address was taken, and may have lost its body.
    for name in re.findall(r"^declare .*@js_kept_(\w+)\(", text, re.MULTILINE):
        text = _sub(rf"@js_kept_{name}\b", f"@{name}", text)
    # The linker would drop an internal function for one of the same group in another object.
    text = _lines(r"^(define internal .*?) comdat(\(\$[^)]*\))?(?= )", r"\1", text)
    return _lines(
        r"^declare .*@js_enzyme_stop_(float|double)\(.*",
        r"define internal \1 @js_enzyme_stop_\1(\1 %x) { ret \1 %x }",
        text,
    )


def downgraded(text: str) -> str:
    """From the syntax of LLVM 24 to that of LLVM 22."""
    text = re.sub(r"^(!\d+ = distinct !\{!\d+), i1 (?:false|true)", r"\1", text, flags=re.MULTILINE)
    text = _sub(r" dead_on_return\(\d+\)", "", text)
    text = _sub(r", target_mem\d*: \w+|target_mem\d*: \w+, ", "", text)
    text = _sub(
        r"(?P<cast> [su]itofp)( (contract|nsz|nnan|ninf|arcp|afn|reassoc))+", r"\g<cast>", text
    )
    return "\n".join(map(_with_exact_numbers, text.split("\n")))


def _with_exact_numbers(line: str) -> str:
    """LLVM 22 wants a float or double as the bits of a double. Its type is the last one named."""
    kind = "double"

    def rewrite(match: re.Match[str]) -> str:
        nonlocal kind
        token = match[0]
        if token in ("float", "double", "x86_fp80", "fp128"):
            kind = token
        elif not token.startswith('"'):
            return _exact(token, kind)
        return token

    return _TOKENS.sub(rewrite, line)


def _exact(number: str, kind: str) -> str:
    if number.startswith("f0x"):
        digits = number[3:]
        if len(digits) == 20:
            return f"0xK{digits}"
        if len(digits) == 32:
            return f"0xL{digits[16:]}{digits[:16]}"
        if len(digits) == 16:
            return f"0x{digits}"
        (value,) = struct.unpack(">f", bytes.fromhex(digits))
    elif kind in _LONG_DOUBLES:
        return _exact(f"f0x{_long_double(number, kind)}", kind)
    else:
        value = float(number.replace("qnan", "nan"))
        if kind == "float":
            (value,) = struct.unpack(">f", struct.pack(">f", value))
    return "0x" + struct.pack(">d", value).hex().upper()


def _long_double(number: str, kind: str) -> str:
    """Its bits in hexadecimal: a sign, an exponent of 15 bits, and the significand."""
    fraction, stored = _LONG_DOUBLES[kind]
    one, bias = 1 << fraction, 16383
    if number[1:] in ("inf", "qnan"):
        exponent, significand = 2 * bias + 1, one + one // 2 * (number[1:] == "qnan")
    elif value := abs(Fraction(number)):
        power = value.numerator.bit_length() - value.denominator.bit_length()
        power = max(power - (value < Fraction(2) ** power), 1 - bias)
        significand = round(value / Fraction(2) ** power * one)
        if significand == 2 * one:
            power, significand = power + 1, one
        exponent = power + bias if significand >= one else 0
    else:
        exponent = significand = 0
    head = (number[0] == "-") << 15 | exponent
    return f"{head:04X}{significand % (1 << stored):0{stored // 4}X}"
