"""Reads LLVM's text as functions, blocks and instructions."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

LOCAL = r'%(?:"[^"]*"|[\w.$-]+)'
FUNCTION = re.compile(
    r'^define [^@\n]*@("[^"]*"|[\w.$-]+)\(.*\n(?:[^}\n].*\n|\n)*\}$', re.MULTILINE
)
_LINE = re.compile(rf'^(?:("[^"]*"|[\w.$-]+):| +(?:({LOCAL}) = )?(?:(?:must|no)?tail )?(.*))')


@dataclass(frozen=True)
class Instruction:
    name: str  # With its `%`, or empty.
    text: str  # From the opcode on.
    block: str  # With its `%`.
    line: int = 0  # In the function's text, whose first is 0.

    @property
    def opcode(self) -> str:
        return self.text.partition(" ")[0]

    @functools.cached_property
    def operands(self) -> list[str]:
        """The values, blocks and named types that it mentions."""
        return re.findall(LOCAL, self.text)


@dataclass(frozen=True)
class Function:
    name: str
    text: str

    @property
    def is_given_to_enzyme(self) -> bool:
        return self.name.startswith("preprocess_")

    @functools.cached_property
    def instructions(self) -> list[Instruction]:
        found, block = [], "%"
        for number, line in enumerate(self.text.split("\n")):
            if match := _LINE.match(line):
                label, name, text = match.groups("")
                if label:
                    block = f"%{label}"
                else:
                    found.append(Instruction(name, text, block, number))
        return found

    @functools.cached_property
    def definitions(self) -> dict[str, Instruction]:
        return {each.name: each for each in self.instructions if each.name}

    @functools.cached_property
    def users(self) -> dict[str, list[Instruction]]:
        found = defaultdict(list)
        for each in self.instructions:
            for operand in each.operands:
                found[operand].append(each)
        return found

    @functools.cached_property
    def successors(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = defaultdict(list)
        for each in self.instructions:
            found[each.block] += re.findall(rf"\blabel ({LOCAL})", each.text)
        return found

    @functools.cached_property
    def predecessors(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for block, successors in self.successors.items():
            for each in successors:
                found[each].append(block)
        return found

    @functools.cached_property
    def following(self) -> Callable[[str], set[str]]:
        """Gives the blocks that may run after a block. It is among them if it is in a loop."""
        steps = self.successors
        return functools.cache(lambda block: closure(steps[block], steps.__getitem__))

    def definition(self, value: str) -> Instruction:
        """A blank one for a parameter or a constant."""
        return self.definitions.get(value) or Instruction(value, "", "")

    def users_through(self, value: str, opcodes: tuple[str, ...]) -> list[Instruction]:
        """The users of a value, and of all that these opcodes make from it."""

        def onward(each: str) -> list[str]:
            return [user.name for user in self.users[each] if user.opcode in opcodes]

        return [user for each in closure([value], onward) for user in self.users[each]]

    def is_in_loop(self, instruction: Instruction) -> bool:
        return bool(instruction.block) and instruction.block in self.following(instruction.block)

    def loop(self, header: str, latch: str) -> set[str]:
        """The blocks of the loop in which `latch` leads back to `header`, if there is one."""
        found = closure([latch], lambda block: [] if block == header else self.predecessors[block])
        return set() if self.instructions[0].block in found or header not in found else found

    def first_with(self, value: str) -> Instruction:
        """The first instruction before which another that uses `value` can be put."""
        made = self.definition(value)
        if made.opcode == "invoke":
            returns_to = self.successors[made.block][0]
            later = (each for each in self.instructions if each.block == returns_to)
        else:
            later = (each for each in self.instructions if each.line > made.line)
        return next(each for each in later if each.opcode not in ("phi", "alloca"))

    def is_defined_at(self, value: str, user: Instruction) -> bool:
        """Whether every path to `user` defines `value`."""
        made, entry = self.definition(value), self.instructions[0].block
        if made.block in ("", user.block):
            return made.line < user.line
        steps = {**self.successors, made.block: []}
        return user.block not in closure([entry], steps.__getitem__)

    def sources(self, pointer: str) -> list[str]:
        """The pointers that it is chosen from, or an offset of."""
        made = self.definition(pointer)
        if made.opcode == "phi":
            return re.findall(rf"\[ ({LOCAL}),", made.text)
        if made.opcode in ("getelementptr", "select"):
            return re.findall(rf", ptr ({LOCAL})", made.text)
        return []

    def origins(self, pointer: str) -> set[str]:
        """The allocations, parameters and loaded pointers that it may point into."""
        return {each for each in closure([pointer], self.sources) if not self.sources(each)}


def functions(text: str) -> Iterator[Function]:
    return (Function(each[1].strip('"'), each[0]) for each in FUNCTION.finditer(text))


def given_to_enzyme(listing: str) -> Iterator[Function]:
    """The functions in Enzyme's listing, as they were before it differentiated them."""
    return (each for each in functions(listing) if each.is_given_to_enzyme)


def closure(start: Iterable[str], step: Callable[[str], Iterable[str]]) -> set[str]:
    """`start`, and all that repeated steps lead to."""
    seen = set(start)
    left = list(seen)
    while left:
        more = set(step(left.pop())) - seen
        seen |= more
        left += more
    return seen
