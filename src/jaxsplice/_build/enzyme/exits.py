"""Keeps `exit`, `abort` and a failed `assert` in a derivative.

Enzyme takes every call to return. One that can neither return nor throw is then dropped, with the
test that leads to it. So these three, and all that calls them, are made to seem able to throw.
js_enzyme/exits.h gives them names that LLVM knows nothing of.
"""

import re

_EXITS = "@js_(?:libc|kept)_"


def are_called(text: str) -> bool:
    """Whether the source has such a call, by its code or by Enzyme's listing."""
    return "js_enzyme_has_exit" in text or "js_libc_" in text


def throwing(text: str) -> str:
    """Edits code that Enzyme has yet to see. LLVM works out anew which functions cannot throw."""
    groups = "|".join(re.findall(r"^attributes (#\d+) = .* nounwind ", text, re.MULTILINE))
    for pattern, replacement in (
        (r"^(attributes .*?) nounwind ", r'\1 "js" '),  # A group may not be empty.
        (rf"^declare (?!.*{_EXITS}).* ({groups})\b", r"\g<0> nounwind"),
        (rf"^declare .*{_EXITS}.*", r'\g<0> nofree "enzyme_inactive"'),
    ):
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return text
