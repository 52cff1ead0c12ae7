"""Writes the calls of Enzyme that make each derivative, in terms of js_enzyme/item.h.

A derivative of order k is a tower of functions. Level 0 is the user's, and each further level
differentiates the one below. All go forward, except that the top may go in reverse.

Reverse mode must be on top. It skips a product whose adjoint is zero, so that a NaN in a branch not
taken poisons nothing, and a derivative of that test would be wrong wherever an adjoint is zero.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jaxsplice._build.compile import glue
from jaxsplice._build.declarations import Declarations
from jaxsplice._errors import BuildError
from jaxsplice._signature import ArraySpec, DType
from jaxsplice._signature.derivative import Derivative, Mode, Role, Use

_HALVES = (DType.f16, DType.bf16)


@dataclass(frozen=True)
class Pointer:
    """One parameter of a level: an array of the function, or a derivative of one."""

    is_result: bool
    index: int  # Among the function's arguments, or among its results.
    levels: tuple[int, ...] = ()  # Those that have differentiated it, counting from 0.

    @property
    def name(self) -> str:
        return "_".join(map(str, ["js_r" if self.is_result else "js_a", self.index, *self.levels]))


def for_derivatives(
    declared: Declarations,
    derivatives: Sequence[Derivative],
    *,
    checks_activity: bool,
    with_prototypes: bool,
) -> glue.Glue:
    """With `checks_activity`, the code finds out as it runs which pointers have derivatives."""
    kernels = [declared.kernels.index(each.function) for each in derivatives]
    naming = [
        line
        for index in dict.fromkeys(kernels)
        for line in glue.kernel_naming(index, declared.kernels[index])
    ]
    entries: list[str] = []
    for number, (index, derivative) in enumerate(zip(kernels, derivatives, strict=True)):
        _check_types(derivative)
        variant = derivative.function.variants().index(derivative.variant)
        entries.append(f'#line 1 "<kernel {index} variant {variant}>"')
        entries += _Tower(derivative, glue.derivative_symbol(number), checks_activity).lines(index)
    whole = glue.assemble(declared, "loop.h", naming, entries)
    includes = "#include <js_enzyme/item.h>\n" + whole.includes
    prototypes = glue.prototypes(declared) * with_prototypes
    return dataclasses.replace(whole, includes=includes, prototypes=prototypes)


def _check_types(derivative: Derivative) -> None:
    function = derivative.function
    moving = [function.arguments[index] for each in derivative.moving for index in each]
    for array in (*moving, *function.results):
        if (dtype := function.dtype(array, derivative.variant)) in _HALVES:
            raise BuildError(
                f"{function.title}: Enzyme cannot differentiate {dtype.name}, which C++ holds as"
                f" bits ({array}). Use f32 and convert in JAX, or write a rule with op.defjvp"
            )


@dataclass(frozen=True)
class _Tower:
    derivative: Derivative
    symbol: str
    checks_activity: bool

    def lines(self, kernel: int) -> Iterator[str]:
        function, symbol = self.derivative.function, self.symbol
        pointers = [Pointer(False, index) for index in range(len(function.arguments))]
        pointers += [Pointer(True, index) for index in range(len(function.results))]
        # As in an ordinary call, an argument that is updated gives its place to its result.
        updated = {each.in_place: Pointer(True, i) for i, each in enumerate(function.results)}
        passed = [updated.get(each.index, each) for each in pointers if not each.is_result]
        passed += [each for each in pointers if each.is_result and each not in passed]

        readers = glue.readers(glue.parameters(function, self.derivative.variant))
        yield f"using {symbol}_t = js::enzyme::Function<{glue.callee(kernel, function)}{readers}>;"
        yield f"using {symbol}_frame = js::enzyme::Frame<{', '.join(map(self._like, passed))}>;"
        body = [
            f"js::enzyme::copy<{self._like(result)}>"
            f"(js_frame->sizes[{index}], {Pointer(False, index).name}, {result.name});"
            for index, result in updated.items()
            if index is not None
        ]
        body.append(f"{symbol}_t::invoke(*js_frame, {', '.join(each.name for each in passed)});")
        yield self._define(0, pointers, " ".join(body))
        for level in range(self.derivative.order):
            groups = [self._with_derivative(each, level) for each in pointers]
            pointers = [pointer for group in groups for pointer in group]
            yield self._define(level + 1, pointers, self._differentiate(level, groups))
        buffers = ", ".join(map(self._buffer, pointers))
        top = f"{symbol}_level{self.derivative.order}"
        yield f"using {symbol}_items = js::enzyme::Items<{symbol}_frame, {top}, {buffers}>;"
        yield f'JS_ENZYME_ENTRY({symbol}, {symbol}_t, {symbol}_items, "{function.title}");'

    def _define(self, level: int, pointers: Sequence[Pointer], body: str) -> str:
        listed = "".join(f", void* __restrict {each.name}" for each in pointers)
        frame = f"const {self.symbol}_frame* __restrict js_frame"
        return f"JS_ENZYME_LEVEL {self.symbol}_level{level}({frame}{listed}) {{ {body} }}"

    def _with_derivative(self, pointer: Pointer, level: int) -> list[Pointer]:
        if pointer.is_result:
            moves = pointer.index in self.derivative.float_results
        else:  # A tangent is a constant to the levels above it.
            moves = not pointer.levels and pointer.index in self.derivative.moving[level]
        moved = Pointer(pointer.is_result, pointer.index, (*pointer.levels, level))
        return [pointer, moved] if moves else [pointer]

    def _is_reverse(self, level: int) -> bool:
        return self.derivative.mode is Mode.REVERSE and level == self.derivative.order - 1

    def _differentiate(self, level: int, groups: Sequence[Sequence[Pointer]]) -> str:
        words = [f"{self.symbol}_level{level}"]
        words += ["enzyme_runtime_activity"] * self.checks_activity
        words += ["enzyme_strong_zero"] * self._is_reverse(level)
        words += ["enzyme_const", "js_frame"]
        for group in groups:
            words += ["enzyme_dup" if len(group) > 1 else "enzyme_const"]
            words += [each.name for each in group]
        mode = "autodiff" if self._is_reverse(level) else "fwddiff"
        return f"__enzyme_{mode}({', '.join(words)});"

    def _like(self, pointer: Pointer) -> str:
        function = self.derivative.function
        array: ArraySpec = (function.results if pointer.is_result else function.arguments)[
            pointer.index
        ]
        index = next(
            position
            for position, role in enumerate(self.derivative.roles())
            if (role.is_of_argument, role.index) == (not pointer.is_result, pointer.index)
        )
        element = glue.CXX_TYPES[function.dtype(array, self.derivative.variant)]
        sizes = [size if isinstance(size, int) else -1 for size in array.sizes]
        details = [index, element, str(array.takes_batch).lower(), *sizes]
        return f"js::enzyme::Like<{', '.join(map(str, details))}>"

    def _buffer(self, pointer: Pointer) -> str:
        roles = list(self.derivative.roles())
        use, role = self._use(pointer)
        details = [f"js::enzyme::{use}", self._like(pointer)]
        if role in roles:
            details += [str(roles.index(role)), *[str(pointer.index)] * (use == "kTangent")]
        return f"js::enzyme::Buffer<{', '.join(details)}>"

    def _use(self, pointer: Pointer) -> tuple[str, Role | None]:
        """Its `Use` in item.h, and the array of the derivative that it is, if any."""
        index, levels = pointer.index, pointer.levels
        is_adjoint = bool(levels) and self._is_reverse(levels[-1])
        if not pointer.is_result:
            if is_adjoint:
                return "kGradient", Role(Use.GRADIENT, index)
            if levels:
                return "kTangent", Role(Use.TANGENT, index, levels)
            return "kArgument", Role(Use.ARGUMENT, index)
        if len(levels) == self.derivative.order:
            if is_adjoint:
                return "kSeed", Role(Use.COTANGENT, index)
            return "kResult", Role(Use.DERIVATIVE, index)
        if not levels and Role(Use.RESULT, index) in self.derivative.results:
            return "kResult", Role(Use.RESULT, index)
        return "kWork", None
