"""Tells the code in C++ text from its comments and strings, which must never decide a build."""

import re

_SPLICE = re.compile(r"\\[ \t]*\n")
_CONTINUED = re.compile(r"^(?:.*\\[ \t]*\n)+.*", re.MULTILINE)
# A number is matched only so that a separator in it, as in 1'000, does not start a character.
_TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/)
    |(?P<header>\#[ \t]*include[ \t]*<[^>\n]*>)
    |(?P<raw>\b(?:u8|[uUL])?R"(?P<fence>[^\s()\\]{0,16})\(.*?\)(?P=fence)")
    |(?P<number>\b\d\w*(?:'\w+)+)
    |(?P<string>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])+')""",
    re.DOTALL | re.VERBOSE,
)
_CONDITIONAL = re.compile(r"[ \t]*#[ \t]*(if|el|endif)\w*(.*)")
_NEVER = re.compile(r"^[ \t]*#[ \t]*if[ \t]+(?:0|false)[ \t]*$", re.MULTILINE)


def code(text: str, *, strings: bool = False) -> str:
    """The text with no comments and no `#if 0` blocks, and with empty strings unless `strings`.

    Lines keep their numbers. One that a backslash continues is joined to the next.
    """

    def replace(match: re.Match[str]) -> str:
        if match["comment"] or match["raw"]:
            return (" " if match["comment"] else '""') + "\n" * match[0].count("\n")
        return '""' if match["string"] and not strings else match[0]

    joined = _CONTINUED.sub(lambda m: _SPLICE.sub("", m[0]) + "\n" * m[0].count("\n"), text)
    plain = _TOKEN.sub(replace, joined)
    return _without_disabled(plain) if _NEVER.search(plain) else plain


def _without_disabled(text: str) -> str:
    lines, depth = [], 0  # How many conditionals are open, from the `#if 0` on.
    for line in text.split("\n"):
        kind = match[1] if (match := _CONDITIONAL.match(line)) else None
        if depth == 1 and kind in ("el", "endif"):
            depth = 0
        elif depth:
            depth += (kind == "if") - (kind == "endif")
            line = ""
        elif _NEVER.match(line):
            depth = 1
        lines.append(line)
    return "\n".join(lines)
