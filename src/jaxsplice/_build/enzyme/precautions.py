"""Finds the mistakes of Enzyme's that a second run, with a slower setting, avoids.

They show in its listing, which has each function as it was given, named `preprocess_...`, and each
derivative as it was made.
"""

import enum
import re
from collections.abc import Iterator

from jaxsplice._build.enzyme import code
from jaxsplice._build.enzyme.code import LOCAL, Function

_RELEASE = re.compile(rf"call void @(?:free|_Zd[la]Pv\w*)\(ptr [^%,]*({LOCAL})")
_COUNTER = re.compile(r"""(load i64|store i64 \S+), ptr (%"[^"]*'ac[^"]*")""")


class Precaution(enum.Flag):
    NONE = 0
    CHECK_ACTIVITY = enum.auto()  # Find out as the code runs which pointers have derivatives.
    RELEASE_LATE = enum.auto()  # Hide `free` and `delete`, and do them when the item ends.
    EDIT_FIRST = enum.auto()  # Optimise, and edit the code as aliases, running and exits say.
    KEEP_BRANCHES = enum.auto()  # Do not jump straight to a branch whose condition is known.
    KEEP_EACH_PASS = enum.auto()  # Keep a value for each pass of a loop, even if it is the same.
    KEEP_MORE = enum.auto()  # Do not search for the fewest values from which to compute the rest.


class Needed(Exception):
    """The build must be made again, with these precautions too."""

    def __init__(self, precautions: Precaution) -> None:
        self.precautions = precautions


def has_mixed_activity(listing: str) -> bool:
    """Whether Enzyme has guessed, of a pointer that may or may not be to an array that moves."""
    return "Mismatched activity" in listing


def has_shared_release(listing: str) -> bool:
    """Whether one `delete` may be of either of two allocations.

    Enzyme leaves it in the forward pass for the one, and repeats it in reverse for the other.
    """
    return any(
        sum(function.definition(each).opcode in ("call", "invoke") for each in origins) > 1
        for function in code.given_to_enzyme(listing)
        for origins in map(function.origins, _RELEASE.findall(function.text))
    )


def has_loop_with_two_entries(listing: str) -> bool:
    """Enzyme does not see that as a loop, so its reverse pass is wrong or never ends.

    A `goto` can make one. So can the optimiser, from a loop that switches on a state.
    """
    return any(map(_has_loop_with_two_entries, code.given_to_enzyme(listing)))


def _has_loop_with_two_entries(function: Function) -> bool:
    """Searches depth first for a jump back, to a block that not every path has been through."""
    entry = function.instructions[0].block
    path, seen = {entry: iter(function.successors[entry])}, {entry}
    while path:
        block = next(reversed(path))
        following = next(path[block], None)
        if following is None:
            del path[block]
        elif following not in seen:
            seen.add(following)
            path[following] = iter(function.successors[following])
        elif following in path and not function.loop(following, block):
            return True
    return False


def counts_iterations(listing: str) -> bool:
    """Whether some loop's length is kept for each pass of another, as a stale counter needs."""
    return "loopLimit_" in listing


def has_quicksort(listing: str) -> bool:
    """The standard library's is known to have a stale counter, which saves a slow search for it."""
    return re.search(r"@preprocess_\w*__intro(sort|select)", listing) is not None


def has_stale_counter(listing: str) -> bool:
    """Whether the reverse pass uses a loop's counter outside that loop. It needs a raw listing.

    That happens where the place at which an inner `while` stopped is used after the loop around it,
    as in a quicksort. Enzyme looks it up for the wrong pass of the outer loop.
    """
    return any(
        not _live(function).isdisjoint(_stale_reads(function))
        for function in code.functions(listing)
        if "'ac" in function.text
    )


def _stale_reads(function: Function) -> Iterator[str]:
    accesses = [(each, _COUNTER.match(each.text)) for each in function.instructions]
    for counter in {match[2] for _, match in accesses if match}:
        own = [each for each, match in accesses if match and match[2] == counter]
        outside = _outside(function, {each.block for each in own if each.opcode == "store"})
        for each in own:
            if each.opcode == "store":
                outside.discard(each.block)
            elif each.block in outside:
                yield each.name


def _outside(function: Function, setting: set[str]) -> set[str]:
    """The blocks that may start outside a reversed loop, given those that set its counter."""
    steps = {block for block in setting if block.lstrip('%"').startswith("incinvert")}
    exits = [
        block
        for choices in function.successors.values()
        if not steps.isdisjoint(choices)
        for block in choices
        if block not in steps
    ]
    return code.closure(
        [function.instructions[0].block, *exits],
        lambda block: [] if block in setting else function.successors.get(block, []),
    )


def _live(function: Function) -> set[str]:
    """The values on which some effect depends."""
    effects = (each for each in function.instructions if not each.name or each.opcode == "call")
    return code.closure(
        (operand for each in effects for operand in each.operands),
        lambda value: function.definition(value).operands,
    )
