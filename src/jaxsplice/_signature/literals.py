"""Respells the literals that Python's parser would warn about, such as `'\\d'` or `1if`.

A warning would reach the user as noise about `<unknown>`, or as an error under `-W error`. It
cannot be filtered, because the filters are shared by every thread of the process.
"""

import re

from jaxsplice._signature.annotations import Malformed

# Comments, names and `...` are matched only so that nothing inside them is taken for a literal.
_TOKEN = re.compile(
    r"""
      \#[^\r\n]*
    | (?P<prefix>[bfrtu]{0,2}) (?P<quote>'{3}|"{3}|'|") (?:\\.|[^\\])*? (?:(?P=quote)|\\?\Z)
    | (?:[a-z_]|[^\x00-\x7f]) (?:\w|[^\x00-\x7f])*
    | \.\.\.
    | (?P<number>
          0x[\da-f_]* | 0o[0-7_]* | 0b[01_]*
        | (?:\d[\d_]*\.?[\d_]* | \.\d[\d_]*) (?:e[+-]?\d[\d_]*)? j?
      )
    """,
    re.ASCII | re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
_ESCAPE = re.compile(r"\\(?:(?P<octal>[0-7]{1,3})|(?P<letter>.))", re.DOTALL)
_KNOWN_ESCAPES = "\n\r\\'\"abfnrtvxNuU"
_KEYWORDS_AFTER_NUMBER = ("and", "else", "for", "if", "in", "is", "not", "or")


def respell(text: str) -> str:
    """Text with the same syntax tree as `text`, which `ast.parse` reads without a warning."""
    return _TOKEN.sub(_respell_token, text)


def _respell_token(token: re.Match[str]) -> str:
    if token["number"] and token.string.startswith(_KEYWORDS_AFTER_NUMBER, token.end()):
        return token[0] + " "
    if not token["quote"] or token["prefix"].lower() == "r":
        return token[0]
    if token["prefix"].lower() not in ("", "u"):
        raise Malformed(f"a string must be a literal str, with no '{token['prefix']}' before it")
    return _ESCAPE.sub(_respell_escape, token[0])


def _respell_escape(escape: re.Match[str]) -> str:
    if escape["octal"]:
        return f"\\u{int(escape['octal'], 8):04x}"  # Python warns of those above \377.
    # An unknown escape stands for the backslash and the letter.
    return escape[0] if escape["letter"] in _KNOWN_ESCAPES else "\\" + escape[0]
