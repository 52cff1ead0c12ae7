"""Keeps the user's macros, from their source or their flags, out of our own C++.

Any word may be a macro, `float` and `static_assert` included. So each word that our code uses is
undefined while that code is read.
"""

import functools
import re
from collections.abc import Collection

from jaxsplice._build import text
from jaxsplice._build.compile.headers import INCLUDE

_WORD = re.compile(r"\b[A-Za-z_]\w*")
_DEFINITION = re.compile(r"^#define JS_\w+(.*)", re.MULTILINE)
# The macros that glue.h uses, but that are defined before the source.
_SHARED = ("JS_KERNEL", "JS_INLINE", "JS_NOTE", "JS_NOTE_ENTRY")
_DIRECTIVE_OR_STRING = re.compile(r'^#.*|"[^"\n]*"', re.MULTILINE)
# Words that are meant to be macros, or may be so in the compiler's or CUDA's headers.
_MEANT = re.compile(
    r"[A-Z0-9_]{2,}|__(?!attribute__$|asm__$|restrict$)\w+|offsetof|_(set|long)jmp"
    r"|cuda\w+|(block|thread|grid)(Idx|Dim)"
)


def _words(code: str) -> set[str]:
    found = set(_WORD.findall(_DIRECTIVE_OR_STRING.sub(" ", code)))
    return {word for word in found if not _MEANT.fullmatch(word)}


@functools.cache
def _headers() -> str:
    return text.code("".join(path.read_text() for path in sorted(INCLUDE.glob("jaxsplice/**/*.h"))))


def _in_macros() -> set[str]:
    return _words("\n".join(_DEFINITION.findall(_headers())))


def _pragmas(action: str) -> str:
    return "".join(f'#pragma {action}_macro("{name}")\n' for name in _SHARED)


def before_source(includes: str) -> str:
    """Our includes, with the macros of the command line set aside while they are read."""
    words = sorted(_words(_headers()) | _in_macros())
    hide = '#ifdef {0}\n#pragma push_macro("{0}")\n#undef {0}\n#define JS_HID_{0}\n#endif\n'
    show = '#ifdef JS_HID_{0}\n#pragma pop_macro("{0}")\n#endif\n'
    return "".join([*map(hide.format, words), includes, *map(show.format, words), _pragmas("push")])


def declarations(code: str, names: Collection[str]) -> str:
    """Code of ours before the source. Macros reach the user's `names` in it, and nothing else."""
    words = sorted(_words(code) - {*names})
    hide, show = '#pragma push_macro("{0}")\n#undef {0}\n', '#pragma pop_macro("{0}")\n'
    return "".join([*map(hide.format, words), code, *map(show.format, words)])


def after_source(naming: str, names: Collection[str], rest: str) -> str:
    """Our code after the source. Macros reach the user's `names` in `naming`, and nothing else."""

    def undefined(words: Collection[str]) -> str:
        return "".join(f"#undef {word}\n" for word in sorted(words))

    return "".join(
        [
            _pragmas("pop"),
            undefined((_words(naming) | _in_macros() | {"static_assert", "true"}) - {*names}),
            # An unfinished declaration, such as a lone `static`, is an error here.
            '#line 1 "<end>"\nstatic_assert(true, "");\n#pragma pack()\n',
            "#include <jaxsplice/glue.h>\n",
            naming,
            undefined(_words(rest) | _in_macros()),
            rest,
        ]
    )
