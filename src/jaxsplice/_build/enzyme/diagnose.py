"""Turns what Enzyme printed, often pages of LLVM's text, into a few lines about the user's code."""

import re
import signal
from collections.abc import Iterable
from pathlib import Path

from jaxsplice._build.compile.headers import INCLUDE
from jaxsplice._os import system

TIME_LIMIT = "JAXSPLICE_ENZYME_SECONDS"

_OTHER_WAYS = "Other ways to a derivative are derive=True, op.defjvp and op.def_finite_differences"
_STOP = "If it needs no derivative, pass its inputs through js::stop_gradient"
_ERROR = re.compile(
    r"^error: (?:(.*?):(\d+):\d+: )?(?:in function .*?: (?=Enzyme:))?", re.MULTILINE
)
_SYMBOL = re.compile(r"\b_Z\w+")
_ASSEMBLY = r'inline asm|\basm (?:sideeffect )?"'
_MOST_ERRORS = 3
_MOST_COLUMNS = 200

# What Enzyme says, what that means, and the cure.
_KNOWN = (
    (
        r"found for __cxa_(thread_)?atexit",
        "a static or thread_local object inside a function",
        "Make it a local, or take memory from js::Context's scratch",
    ),
    (
        r"(?:found for |empty function \()js_enzyme_memmove",
        "a call of memmove",
        "Use std::copy, std::copy_backward or a loop",
    ),
    (
        r"found for (c(?:exp|log|sqrt|pow|arg|proj|a?(?:sin|cos|tan)h?))[fl]?\s",
        "the function {} of a complex number",
        "Write it with functions of real() and imag()",
    ),
    (
        r"found for (next(?:after|toward)|remquo|modf|[lt]gamma|digamma)[fl]?\s",
        "the function {}, for which it has no rule",
        _STOP,
    ),
    (
        r"(?:found for |empty function \()(?:_ZNSt6thread|std::thread|pthread_create)",
        "a thread",
        "Use js::Context's parallel_for",
    ),
    (
        r"No (?:forward mode derivative|augmented forward pass|reverse pass) found for ([\w.$:]+)"
        r"|No create nofree of empty function \(([\w.$:]+)",
        "a call of {}, whose source it cannot see",
        f"Give its C or C++ file in sources=. {_STOP}",
    ),
    (r"unknown intrinsic[^@]*@llvm\.(\w+)", "the function {}, for which it has no rule", _STOP),
    (_ASSEMBLY, "inline assembly", _STOP),
    (
        r"Illegal updateAnalysis|cannot handle unknown binary operator",
        "memory or bits that are used both as a floating-point number and as an integer",
        "Keep floats in a std::vector, and not in a union, a buffer of bytes, std::function or a"
        f" container of nodes such as std::list. {_STOP}",
    ),
    (
        r"cannot handle above cast",
        "a small struct of floats, which the compiler copies as one integer",
        "Assign its members one by one, or use an array for each",
    ),
    (
        r"Cannot deduce (single )?type",
        "a copy of memory whose type it cannot tell",
        "Copy the numbers one by one, or sort indices and not structs. With Eigen, use matrices of"
        " fixed size",
    ),
    (
        r"global variable[^@]*@([\w.$]+)",
        "the global variable {}",
        "Make it const, or pass it as an argument",
    ),
)
# Whatever Enzyme says of a line in one of these headers, it is the container that it cannot follow.
_CONTAINERS = {
    r"stl_(tree|map|set)\.h": "this use of std::map or std::set",
    r"stl_list\.h|list\.tcc": "this use of std::list",
    r"hashtable\w*\.h|unordered_\w+\.h": "this use of std::unordered_map or std::unordered_set",
    r"stl_deque\.h|deque\.tcc": "this use of std::deque",
}
_UNKNOWN = (
    "code for which it has no rule",
    "Write that part with plain loops and arrays of numbers",
)
# Enzyme has rules for these that make it crash.
_FATAL = re.compile(r"\b([lt]gamma)f?(?:_r)?\s*\(")


def is_in_source(printed: str) -> bool:
    """Whether Clang refused the source, so that Enzyme never ran."""
    return re.search(r"^\d+ errors? generated", printed, re.MULTILINE) is not None


def clang_errors(printed: str) -> str:
    """What Clang printed, without what the entry point adds."""
    if re.search(r"^\S*(intrin|arm_neon)\.h:\d+:\d+: error", printed, re.MULTILINE):
        return "It cannot read vector intrinsics. Give plain code too, behind #ifndef __SSE2__"
    own = re.split(r"^\d+ errors? generated", printed, flags=re.MULTILINE)[0]
    # This Clang takes no notice of #line, except in the margin of what it quotes.
    own = re.sub(r"^\S*unit\.cc:\d+(:.*\n *(\d+) \|)", r"source:\2\1", own, flags=re.MULTILINE)
    return re.sub(r"^In file included from /enzyme_call/.*\n", "", own, flags=re.MULTILINE)


def wrote_invalid_code(printed: str) -> bool:
    return "failed verification" in printed


def has_error(printed: str) -> bool:
    """After an error Enzyme still returns code, which crashes or is wrong."""
    return _ERROR.search(printed) is not None


def errors(title: str, printed: str, work: Path) -> str:
    """`work` is the folder that holds the source, if that was given as text."""
    found: dict[str, str] = {}
    _, *parts = _ERROR.split(printed)
    for file, line, text in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        what, cure = _meaning(text, file or "")
        found.setdefault(f"  {what}{_place(file, line, work)}", cure)
    # One cause often leads to errors that say less.
    found = {what: cure for what, cure in found.items() if cure != _UNKNOWN[1]} or found
    shown = list(found)[:_MOST_ERRORS]
    cures = [f"{cure}." for cure in dict.fromkeys(map(found.get, shown)) if cure]
    return "\n".join([f"{title}: Enzyme cannot differentiate", *shown, *cures, _OTHER_WAYS])


def _meaning(text: str, file: str) -> tuple[str, str]:
    if _is_standard(file):
        name = Path(file).name
        if name == "std_function.h":
            return "this use of std::function", "Pass the lambda itself, to a template"
        for pattern, what in _CONTAINERS.items():
            if re.fullmatch(pattern, name):
                return what, "Keep numbers that have derivatives in a std::vector"
    for pattern, what, cure in _KNOWN:
        if match := re.search(pattern, text):
            name = next(filter(None, match.groups()), "")
            return what.format(_short(system.demangle(name))), cure
    return _UNKNOWN


def _is_standard(file: str) -> bool:
    return "/c++/" in file


def _place(file: str | None, line: str | None, work: Path) -> str:
    if not file or line == "0" or file.startswith(("<", str(INCLUDE.parent))):
        return ""
    if _is_standard(file):
        return f", in the standard library's {Path(file).name}"
    try:
        quoted = Path(file).read_text(errors="replace").split("\n")[int(line or 0) - 1].strip()
    except (OSError, IndexError):
        quoted = ""
    return f", at {file.removeprefix(f'{work}/')}:{line}\n    {quoted[:_MOST_COLUMNS]}".rstrip()


def _short(text: str) -> str:
    line = text.removeprefix("Enzyme:").strip().partition("\n")[0]
    line = _SYMBOL.sub(lambda symbol: system.demangle(symbol[0]), line)
    return line if len(line) <= _MOST_COLUMNS else line[:_MOST_COLUMNS] + " ..."


def crash(title: str, status: int, printed: str, source: str) -> str:
    fatal = _FATAL.search(source)
    if cause := "inline assembly" if re.search(_ASSEMBLY, printed) else fatal and fatal[1]:
        return f"{title}: Enzyme crashed, as it does on {cause}.\n{_STOP}.\n{_OTHER_WAYS}"
    how = signal.strsignal(-status) if status < 0 else f"status {status}"
    telling = re.findall(r"^.*(?:Error|ERROR|Assertion|error:).*", printed, re.MULTILINE)
    lines = [f"  {_short(each)}" for each in telling[:_MOST_ERRORS]]
    if wrote_invalid_code(printed):
        lines.append(_invalid(printed))
    return "\n".join([f"{title}: Enzyme failed on this function ({how})", *lines, _OTHER_WAYS])


def _invalid(printed: str) -> str:
    if re.search(r"__heap_select|__introselect", printed):
        return (
            "It wrote invalid code, as it may for std::nth_element and std::partial_sort in reverse"
            " mode. Use std::stable_sort, or sort indices and not values."
        )
    return "It wrote invalid code. If this was in reverse mode, try forward mode."


def too_slow(title: str, seconds: float) -> str:
    return (
        f"{title}: Enzyme had not finished after {seconds:g} s. It may never finish with a"
        " container such as std::deque, so keep numbers in a std::vector. To wait longer, set"
        f" {TIME_LIMIT}.\n"
        f"{_OTHER_WAYS}"
    )


def written(title: str, symbols: Iterable[str]) -> str:
    names = ", ".join(_short(system.demangle(each).rpartition(")::")[2]) for each in symbols)
    return (
        f"{title}: Enzyme cannot follow a derivative through a global or static variable, and the"
        f" function may write to, or call through: {names}.\n"
        "Make a work buffer a local, or take it from js::Context's scratch. Make a table of numbers"
        " const, and define it outside the function. If it is a container, copy it to a local"
        " before passing it on. Choose among functions with a switch. A mutex cannot be used.\n"
        f"{_OTHER_WAYS}"
    )


def indirect(title: str, symbol: str) -> str:
    return (
        f"{title}: in forward mode, which higher orders use too, Enzyme loses the value that a"
        f" virtual function or a function pointer returns: {_short(system.demangle(symbol))}.\n"
        f"Return it through a reference, or call the function directly.\n{_OTHER_WAYS}"
    )


def no_digamma(title: str) -> str:
    return (
        f"{title}: Enzyme cannot differentiate tgamma, as the C library has no digamma.\n"
        f"{_STOP}.\n{_OTHER_WAYS}"
    )


def stale_counter(title: str) -> str:
    return (
        f"{title}: in reverse mode, Enzyme loses the place at which an inner loop stopped, where"
        " that is used after the loop around it.\n"
        f"Move the inner loop's work into the outer loop, or use forward mode.\n{_OTHER_WAYS}"
    )


def two_entries(title: str) -> str:
    return (
        f"{title}: in reverse mode, Enzyme cannot follow a loop that is entered in the middle,"
        " as by a goto or a case label inside it.\n"
        f"Enter the loop at its top, or use forward mode.\n{_OTHER_WAYS}"
    )


def running_value(title: str) -> str:
    return (
        f"{title}: in reverse mode, Enzyme loses a running maximum, choice or quotient that its"
        f" loop also uses.\nUse forward mode alone, as jax.jacfwd does.\n{_OTHER_WAYS}"
    )


def bytewise(title: str) -> str:
    return (
        f"{title}: Enzyme loses the derivative of a floating-point number that is copied or swapped"
        " byte by byte, as by a generic sort in C.\n"
        f"Copy it as a number or with memcpy, or use std::swap or std::sort.\n{_OTHER_WAYS}"
    )


def small_struct(title: str) -> str:
    return (
        f"{title}: in reverse mode, Enzyme loses the derivative of a small struct that a function"
        f" takes by value.\nPass its members one by one, or use forward mode.\n{_OTHER_WAYS}"
    )


def openmp(title: str) -> str:
    return (
        f'{title}: derive="enzyme" cannot follow OpenMP. Remove -fopenmp from flags=, and use'
        " js::Context's parallel_for"
    )
