"""The glue of `derive=True`: for each derivative, a function of one item that calls the user's.

It names a room for each of the user's parameters, and which arrays fill and empty that room. The
headers in `include/jaxsplice/derive/` do the rest.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from jaxsplice._build.compile import glue
from jaxsplice._build.compile.toolchain import Compiler, Family
from jaxsplice._build.declarations import Declarations
from jaxsplice._build.request import Request
from jaxsplice._os import system
from jaxsplice._signature import ArraySpec, DType, Element, Kind
from jaxsplice._signature.derivative import Derivative, Mode, Role, Use

NOT_A_TEMPLATE = "is not a template on its numbers"  # As entry.h says it.
# What `omp_get_thread_num` is renamed to, so that a derivative which calls it fails to link.
NUMBERED_THREAD = "js_numbered_thread"
# As number.h says it, and the flag that answers it.
NEEDS_DOUBLE, IN_DOUBLE = "the function computes partly in double", "-DJS_DERIVE_IN_DOUBLE"
_LARGEST_LOCAL = 64  # Elements of one array, on a thread's stack.


def runs_in_lanes(derivative: Derivative) -> bool:
    """Whether it can be vectorised over items."""
    signature = derivative.signature
    return not (
        derivative.uses_tape or any(a.rank for a in signature.arguments + signature.results)
    )


def is_wide(derivative: Derivative) -> bool:
    """Whether T is a double. All of a derivative computes in the widest type."""
    function = derivative.function
    lifted = (a for a in function.arguments + function.results if isinstance(a.element, Element))
    return any(function.dtype(a, derivative.variant) in (DType.f64, DType.c128) for a in lifted)


def flags(request: Request, compiler: Compiler) -> list[str]:
    """What a request's derivatives are compiled with, after all other flags."""
    in_lanes = ["-DJS_DERIVE_IN_LANES"] * all(map(runs_in_lanes, request.derivatives))
    without_openmp = ["-fno-openmp-simd", f"-Domp_get_thread_num={NUMBERED_THREAD}"]
    # A template is several times as long with Numbers. GCC would leave it out of line, where no
    # loop over it vectorises, and its `flatten` depends on the order in which templates are used.
    inlining = ["--param=max-inline-insns-auto=600"] * (compiler.family is Family.GCC)
    # GCC would put a value and its tangent in one vector, and an iteration then waits for both.
    apart = ["-fno-tree-slp-vectorize"] * (compiler.family is Family.GCC and bool(in_lanes))
    largest_frame = f"-Wframe-larger-than={system.THREAD_STACK // 2}"
    return [*in_lanes, *inlining, *apart, *without_openmp, largest_frame]


def for_cpu(request: Request, *, with_prototypes: bool) -> glue.Glue:
    declared, derivatives = request.declared, request.derivatives
    titles = [each.title for each in declared.kernels]
    indices = [titles.index(each.function.title) for each in derivatives]
    naming = [
        line
        for index in dict.fromkeys(indices)
        for line in glue.kernel_naming(index, declared.kernels[index])
    ]
    entries = []
    for number, (index, derivative) in enumerate(zip(indices, derivatives, strict=True)):
        item, symbol = Item(derivative, on_gpu=False), glue.derivative_symbol(number)
        invoke = f"js::derive::invoke<{glue.callee(index, derivative.function)}>(js_site, "
        entries += [
            f'#line 1 "<kernel {index}>"',
            *item.definition(f"{symbol}_item", invoke),
            f"using {symbol}_t = js::derive::Entry<{symbol}_item, {item.tape}{item.readers}>;",
            f'JS_KERNEL_ENTRY({symbol}, {symbol}_t, "{item.function.title}");',
        ]
    whole = glue.assemble(declared, "derive/entry.h", naming, entries)
    return dataclasses.replace(whole, prototypes=glue.prototypes(declared) * with_prototypes)


def for_gpu(declared: Declarations, derivative: Derivative) -> glue.Glue:
    """`declared` has only the derivative's signature, which names the entry point as usual."""
    item, symbol = Item(derivative, on_gpu=True), glue.kernel_symbol(0, derivative.variant)
    naming = list(glue.device_naming(0, item.function))
    entries = [
        *item.definition(f"{symbol}_item", f"{glue.device_callee(0, item.function)}::js_invoke("),
        f"using {symbol}_t = js::detail::Launch<{symbol}_item{item.readers}>;",
        f'JS_KERNEL_ENTRY({symbol}, {symbol}_t, "{item.function.title}");',
    ]
    return glue.assemble(declared, "derive/cuda_entry.h", naming, entries)


class Item:
    """Writes the function of one item. Its parameters are named by their places in the call."""

    def __init__(self, derivative: Derivative, on_gpu: bool) -> None:
        self.derivative, self.on_gpu = derivative, on_gpu
        self.function = derivative.function
        self.places = {role: place for place, role in enumerate(derivative.roles())}
        self.borrowed: list[str] = []  # The readers of further parameters.
        self.rooms: list[str] = []  # The declarations of local ones.
        self.operands: list[str] = []
        self.passed = [*self._arguments(), *self._statics(), *self._results()]

    @property
    def readers(self) -> str:
        """Those of all its parameters, each after a comma."""
        own = glue.parameters(self.derivative.signature, self.derivative.variant)
        return glue.readers(own) + "".join(f", js::derive::{each}" for each in self.borrowed)

    @property
    def tape(self) -> str:
        taped = self.derivative.uses_tape and not self.on_gpu
        return f"js::derive::Tape<{self._seeded()}>" if taped else "void"

    def definition(self, name: str, invoke: str) -> Iterator[str]:
        """`invoke` is how the call of the user's function starts."""
        derivative = self.derivative
        count = len(derivative.arguments)
        names = [
            *(f"js_array_{place}" for place in range(count)),
            *self._statics(),
            *(f"js_array_{place}" for place in range(count, len(self.places))),
            *(f"js_borrowed_{n}" for n in range(len(self.borrowed))),
        ]
        types = ", ".join(f"class js_type_{n}" for n in range(len(names)))
        listed = [f"js_type_{n}&& {each}" for n, each in enumerate(names)]
        site = [] if self.on_gpu else ["const js::derive::Site& js_site"]
        yield f"namespace {{ struct {name} {{"
        yield f"  using js_number = {self._number()};"
        yield f"  template <{types}>"
        yield f"  JS_INLINE static auto js_invoke({', '.join([*site, *listed])}) {{"
        yield from (f"    {each};" for each in self.rooms)
        call = f"{invoke}{', '.join(self.passed)})"
        yield f"    const auto js_call = [&]() JS_FORWARDS {{ return {call}; }};"
        yield f"    js::derive::{self._driver()}js_call, {', '.join(self.operands)});"
        yield "    return decltype(js_call())();"
        yield "  }"
        yield "}; }"

    def _driver(self) -> str:
        derivative = self.derivative
        if self.tape != "void":
            return f"reverse_by_tape<js_number>(*static_cast<{self.tape}*>(js_site.tape), "
        if derivative.mode is Mode.REVERSE:
            return "reverse_by_duals<js_number>("
        first = next(role for role in self.places if role.use is not Use.ARGUMENT)
        axis = derivative.directions_axis(first)
        directions = "1" if axis is None else f"js_array_{self.places[first]}.shape({axis})"
        return f"forward<js_number>({directions}, "

    def _is_lifted(self, array: ArraySpec) -> bool:
        return isinstance(array.element, Element) and self.derivative.is_float(array)

    def _seeded(self) -> str:
        """The type with a level for each of v1 to vk."""
        derivative = self.derivative
        partial = derivative.mode is Mode.PARTIALS
        widths = (
            [len(each) for each in derivative.moving] if partial else [1] * len(derivative.tangents)
        )
        nested = "double" if is_wide(derivative) else "js::derive::Float"
        for width in reversed([derivative.width] if derivative.has_directions else widths):
            nested = f"js::derive::Dual<{nested}, {width}>"
        return nested

    def _number(self) -> str:
        if self.derivative.mode is not Mode.REVERSE:
            return self._seeded()
        if self.tape != "void":
            return f"js::derive::Taped<{self._seeded()}>"
        return f"js::derive::Dual<{self._seeded()}, {self.derivative.width or 4}>"

    def _pointer(self, role: Role) -> str:
        if role not in self.places:
            return "nullptr"
        name = f"js_array_{self.places[role]}"
        is_view = (
            self.derivative.like(role).rank or self.derivative.directions_axis(role) is not None
        )
        return f"{name}.data()" if is_view else f"&{name}"

    def _room(self, array: ArraySpec, like: Role, sources: Sequence[Role] | None) -> str:
        """Declares a room shaped as the array `like`. `sources` is None if it is written."""
        dtype = self.function.dtype(array, self.derivative.variant)
        element, lifted = glue.CXX_TYPES[dtype], "js_number"
        sizes = [1] * array.takes_batch + [n if isinstance(n, int) else -1 for n in array.sizes]
        local = -1 not in sizes and math.prod(sizes) <= _LARGEST_LOCAL
        if self._is_lifted(array):
            lifted = lifted if local else self._number()
            element = f"std::complex<{lifted}>" if dtype.kind is Kind.COMPLEX else lifted
        layout = ", ".join([element, f"js::detail::{glue.order_of(array)}", *map(str, sizes)])
        if local:
            kind = f"Local<{layout}>" if sizes else f"Single<{element}>"
            self.rooms.append(f"js::derive::{kind} js_room_{len(self.rooms)}")
            return f"js_room_{len(self.rooms) - 1}"
        places = ", ".join(str(self.places[role]) for role in sources or () if role in self.places)
        filled_from = "js::derive::" + (f"Sources<{places}>" if sources else "NoSources")
        shift = (self.derivative.directions_axis(like) == 0) - array.takes_batch
        self.borrowed.append(f"Borrowed<{filled_from}, {self.places[like]}, {shift}, {layout}>")
        return f"js_borrowed_{len(self.borrowed) - 1}"

    def _seeds(self, index: int) -> Iterator[str]:
        derivative = self.derivative
        partial = derivative.mode is Mode.PARTIALS
        for level, moving in enumerate(derivative.moving if partial else derivative.tangents):
            if index not in moving:
                yield "js::derive::Still()"
            elif partial:
                yield f"js::derive::Unit<{moving.index(index)}>()"
            else:
                yield f"js::derive::tangent({self._pointer(Role(Use.TANGENT, index, (level,)))})"

    def _arguments(self) -> Iterator[str]:
        updates = {each.in_place: at for at, each in enumerate(self.function.results)}
        for index, array in enumerate(self.function.arguments):
            own = Role(Use.ARGUMENT, index)
            if not (self._is_lifted(array) or array.takes_batch or index in updates):
                yield f"js_array_{index}"
                continue
            sources = [
                r for r in self.derivative.arguments if r.is_of_argument and r.index == index
            ]
            room = self._room(array, own, None if index in updates else sources)
            pointers = [self._pointer(own), self._pointer(Role(Use.GRADIENT, index))]
            listed = ", ".join([room, *pointers, *self._seeds(index)])
            self.operands.append(f"js::derive::argument({listed})")
            if index in updates:
                self._result(updates[index], room)
            yield f"{room}.{'out' if index in updates else 'in'}()"

    def _statics(self) -> list[str]:
        return [f"js_static_{n}" for n in range(len(self.function.statics))]

    def _results(self) -> Iterator[str]:
        for index, array in enumerate(self.function.results):
            if array.in_place is None:
                like = next(r for r in self.places if not r.is_of_argument and r.index == index)
                room = self._room(array, like, None)
                self._result(index, room)
                yield f"{room}.out()"

    def _result(self, index: int, room: str) -> None:
        others = [r for r in self.places if r.use in (Use.COTANGENT, Use.DERIVATIVE)]
        roles = [Role(Use.RESULT, index), *(role for role in others if role.index == index)]
        is_fresh = str(self.function.results[index].in_place is None).lower()
        listed = ", ".join([room, is_fresh, *map(self._pointer, roles)])
        self.operands.append(f"js::derive::result({listed})")
