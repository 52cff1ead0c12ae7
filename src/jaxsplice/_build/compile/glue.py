"""Writes the few lines of C++ that join a user's functions to the loops in the headers.

Only the names of functions, classes and fields reach this code, and those are checked identifiers.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxsplice import _signature
from jaxsplice._build.cache.store import fingerprint
from jaxsplice._build.compile import forms
from jaxsplice._build.declarations import CXX_KEYWORDS, Declarations
from jaxsplice._build.request import Sized
from jaxsplice._signature import ArraySpec, ClassSignature, DType, Kind, Signature, Static, Variant

CXX_TYPES = {
    DType.bool: "bool",
    DType.i8: "int8_t",
    DType.i16: "int16_t",
    DType.i32: "int32_t",
    DType.i64: "int64_t",
    DType.u8: "uint8_t",
    DType.u16: "uint16_t",
    DType.u32: "uint32_t",
    DType.u64: "uint64_t",
    DType.f16: "js::f16",
    DType.bf16: "js::bf16",
    DType.f32: "float",
    DType.f64: "double",
    DType.c64: "std::complex<float>",
    DType.c128: "std::complex<double>",
}
STATIC_TYPES = {
    int: "int64_t",
    float: "double",
    bool: "bool",
    str: "std::string_view",
    tuple: "js::In<int64_t, 1>",
}
MISMATCH = "does not match its signature"
# The two symbols of initializers.h.
INITIALIZERS, INITIALIZER_FAILURE = "js_initializers", "js_initializer_failure"
# A name from a header. Only with `::` before it is it safe from the user's `using namespace`.
_OUTSIDE_NAME = re.compile(r"(?<![\w:])(?=(?:js|std)::|u?int\d+_t\b)")


@dataclass(frozen=True)
class Glue:
    """Our code around a user's source."""

    includes: str
    prototypes: str  # These go before the source, and the rest after it.
    naming: str  # Wraps each of the user's `names` in a type.
    names: tuple[str, ...]
    entries: str  # The entry points, in terms of those types.


@dataclass(frozen=True)
class Parameter:
    """One parameter of a kernel's C++ function."""

    name: str
    declared: str  # Its type as a user writes it.
    reader: str  # The type in parameters.h that supplies it.


def parameters(signature: Signature, variant: Variant, *, views: bool = False) -> list[Parameter]:
    """The arguments, statics and results. With `views`, scalars are views of rank 0.

    A method does not take those of its value, though they come first in the call.
    """
    updated = {result.in_place for result in signature.results}
    results = [result for result in signature.results if result.in_place is None]

    def describe(index: int, array: ArraySpec, name: str) -> Parameter:
        element = CXX_TYPES[signature.dtype(array, variant)]
        written = index in updated or index >= len(signature.arguments)
        if not (array.sizes or array.takes_batch or views):
            reader = "Updated" if index in updated else "Result" if written else "Value"
            declared = f"{element}&" if written else element
            return Parameter(name, declared, f"{reader}<{index}, {element}>")
        view = f"js::{'Out' if written else 'In'}<{element}, {array.rank + array.takes_batch}>"
        sizes = [str(size) if isinstance(size, int) else "-1" for size in array.sizes]
        if array.takes_batch:
            sizes.insert(0, "-1")
        details = ", ".join([str(index), view, f"js::detail::{order_of(array)}", *sizes])
        return Parameter(name, view, f"Array<{details}>")

    first = len(signature.arguments)
    arguments = enumerate(signature.own_arguments, first - len(signature.own_arguments))
    return [
        *(describe(index, array, array.name) for index, array in arguments),
        *_statics(signature.own_statics, len(signature.statics) - len(signature.own_statics)),
        *(
            describe(first + index, array, f"result{index if len(results) > 1 else ''}")
            for index, array in enumerate(results)
        ),
    ]


def written(signature: Signature, variant: Variant, *, views: bool = False) -> list[Parameter]:
    """As `parameters`, but as the function has them, with its records and optionals whole."""
    flat = parameters(signature, variant, views=views)
    if not signature.regroups:
        return flat
    count = len(signature.own_arguments)
    arrays = {each.name: each.declared for each in flat[:count]}

    def whole(parameter: _signature.Parameter) -> Parameter:
        if parameter.fields:
            names = forms.variables(signature, parameter)
            chosen = dict(zip((each.name for each in signature.variables), variant, strict=True))
            types = ", ".join(CXX_TYPES[chosen[name]] for name in names)
            declared = parameter.record + (types and f"<{types}>")
        else:
            declared = "js::Rng" if parameter.is_key else arrays[parameter.path]
        declared = f"std::optional<{declared}>" if parameter.flag else declared
        return Parameter(parameter.name, declared, "")

    flags = {static.name for static in signature.statics if static.is_flag}
    return [*map(whole, signature.parameters), *(p for p in flat[count:] if p.name not in flags)]


def order_of(array: ArraySpec) -> str:
    """The `Order` in parameters.h of an array's axes."""
    return "kRows" if not array.fortran else "kBatchOfColumns" if array.takes_batch else "kColumns"


def _statics(statics: tuple[Static, ...], first: int = 0) -> Iterator[Parameter]:
    for index, static in enumerate(statics, first):
        declared = STATIC_TYPES[static.type]
        yield Parameter(static.name, declared, f"Static<{index}, {declared}>")


def readers(listed: list[Parameter]) -> str:
    """The parameters as further template arguments, each after a comma."""
    return "".join(f", js::detail::{parameter.reader}" for parameter in listed)


def expected(
    signature: Signature, variant: Variant, *, views: bool = False, first: Sequence[str] = ()
) -> str:
    """The declaration that would match, for messages. It starts with the parameters in `first`."""
    own = [
        f"{each.declared} {each.name}{'_' if each.name in CXX_KEYWORDS else ''}"
        for each in written(signature, variant, views=views)
    ]
    listed = ", ".join([*first, *own])
    owner = "".join(f"{name}::" for name in (*signature.namespace, signature.owner) if name)
    return f"void {owner}{signature.name}({listed}){' const' if signature.value else ''}"


def kernel_symbol(index: int, variant: Variant) -> str:
    """The name of a variant's entry point. Saved libraries depend on these names."""
    return "_".join(["js_kernel", str(index), *(dtype.name for dtype in variant)])


def value_symbol(index: int, variant: Variant) -> str:
    """How the entry points of a value's variant start. Saved libraries depend on these too."""
    return "_".join(["js_value", str(index), *(dtype.name for dtype in variant)])


def derivative_symbol(number: int) -> str:
    """The entry point of one of a request's `derivatives`. Saved libraries depend on these too."""
    return f"js_derivative_{number}"


def _includes(declared: Declarations, header: str) -> str:
    headers = ["jaxsplice.h", f"jaxsplice/{header}", "jaxsplice/initializers.h"]
    headers += forms.header(declared.kernels + declared.values)
    if any(
        kernel.dtype(array, variant).kind is Kind.COMPLEX
        for kernel in declared.kernels
        for variant in kernel.variants()
        for array in kernel.arguments + kernel.results
    ):
        headers.append("complex")
    statics = [kernel.statics for kernel in declared.kernels]
    statics += [each.statics for each in declared.classes]
    if any(static.type is str for listed in statics for static in listed):
        headers.append("string_view")
    return "".join(f"#include <{header}>\n" for header in headers)


def defines(declared: Declarations) -> list[str]:
    """Flags for every file of the library, since they change how the views are compiled."""
    arrays = (array for kernel in declared.kernels for array in kernel.arguments + kernel.results)
    return [] if any(array.fortran for array in arrays) else ["-DJS_ROW_MAJOR_ONLY"]


def for_cpu(declared: Declarations, *, with_prototypes: bool) -> Glue:
    """`with_prototypes` is for a library whose functions are all in other files."""
    naming: list[str] = []
    entries: list[str] = []
    for index, each in enumerate(declared.classes):
        naming += class_naming(index, each)
        entries += class_entries(index, each)
    for index, value in enumerate(declared.values):
        naming += _value_naming(index, value)
        entries += _value_entries(index, value)
    for index, kernel in enumerate(declared.kernels):
        naming += kernel_naming(index, kernel)
        entries += kernel_entries(index, kernel, functools.partial(kernel_type, index, declared))
    header = "value.h" if declared.values else "method.h" if declared.classes else "loop.h"
    whole = assemble(declared, header, naming, entries)
    return dataclasses.replace(whole, prototypes=prototypes(declared) * with_prototypes)


def for_sizes(declared: Declarations, sized: Sized) -> Glue:
    """The glue of a library that has only one entry point."""
    general = declared.kernels[sized.kernel]
    arrays = [
        dataclasses.replace(array, sizes=sizes)
        for array, sizes in zip(general.arguments + general.results, sized.sizes, strict=True)
    ]
    count = len(general.arguments)
    own = dataclasses.replace(general, arguments=(*arrays[:count],), results=(*arrays[count:],))
    symbol = kernel_symbol(sized.kernel, sized.variant)
    listed = readers(parameters(own, sized.variant))
    runner = f"js::detail::Function<{callee(sized.kernel, general)}{listed}>"
    naming = list(kernel_naming(sized.kernel, general))
    return assemble(declared, "loop.h", naming, _entry(symbol, runner, general.title))


def assemble(
    declared: Declarations, header: str, naming: Sequence[str], entries: Sequence[str]
) -> Glue:
    """Joins lines of glue. Their #line names let an error be traced to a signature."""
    last = f"JS_EXPORT const bool {witness(declared.texts, declared.types)} = true;"
    return Glue(
        includes=_includes(declared, header),
        prototypes="",
        naming="".join(f"{line}\n" for line in naming),
        names=(
            *(n for each in declared.kernels + declared.values for n in forms.users_names(each)),
            *(each.name for each in declared.classes),
        ),
        entries=_OUTSIDE_NAME.sub("::", "".join(f"{line}\n" for line in [*entries, last])),
    )


def witness(signatures: Sequence[str], types: Mapping[str, Sequence[str]]) -> str:
    """A symbol that only a library with these declarations has."""
    return f"js_declares_{fingerprint(signatures, types)}"


def prototypes(declared: Declarations) -> str:
    """A function with a record has none, since only the user can declare its struct."""
    lines = []
    for kernel in declared.kernels:
        for variant in () if kernel.owner or forms.records(kernel) else kernel.variants():
            line = f"void {kernel.name}({', '.join(p.declared for p in written(kernel, variant))});"
            space = "::".join(kernel.namespace)
            lines.append(f"namespace {space} {{ {line} }}\n" if space else f"{line}\n")
    return "".join(lines)


def kernel_naming(index: int, signature: Signature) -> Iterator[str]:
    yield from forms.naming(str(index), signature)
    yield f'#line 1 "<kernel {index}>"'
    if signature.owner:
        yield f"JS_FUNCTION(js_free_{index}, {signature.name});"
        yield f"JS_MEMBER(js_member_{index}, {signature.name});"
    else:
        # Clang infers that a function cannot throw only if no other file can define it too.
        yield f"namespace {{ JS_FUNCTION(js_free_{index}, {forms.qualified(signature)}); }}"


def callee(index: int, signature: Signature, *, views: bool = False) -> str:
    """The type that calls a function of `kernel_naming` with flat arguments."""
    return forms.callee(f"js_free_{index}", str(index), signature, views=views)


def device_naming(index: int, signature: Signature) -> Iterator[str]:
    """As `kernel_naming`, for a JS_KERNEL function on the GPU."""
    yield from forms.naming(str(index), signature)
    yield f'#line 1 "<kernel {index}>"'
    yield f"JS_DEVICE_FUNCTION(js_device_{index}, {forms.qualified(signature)});"


def device_callee(index: int, signature: Signature) -> str:
    return forms.callee(f"js_device_{index}", str(index), signature)


def kernel_type(
    index: int, declared: Declarations, variant: Variant, *, views: bool = False
) -> str:
    """The C++ type that runs one variant of a function or method on the host."""
    signature = declared.kernels[index]
    head = f"Function<{callee(index, signature, views=views)}"
    callees = f"{forms.way(str(index), signature, views=views)}, js_free_{index}, js_member_{index}"
    if signature.value:
        value = declared.values.index(signature.value)
        symbol = value_symbol(value, signature.value_variant(variant))
        head = f"ValueMethod<{callees}, {symbol}_class"
    elif signature.owner:
        owner = [each.name for each in declared.classes].index(signature.owner)
        head = f"Method<{callees}, js_owner_{owner}"
    return f"js::detail::{head}{readers(parameters(signature, variant, views=views))}>"


def kernel_entries(
    index: int, signature: Signature, type_of: Callable[[Variant], str], wrapper: str = "{}"
) -> Iterator[str]:
    """A kernel's entry points. `wrapper` is a format for the C++ type that runs it."""
    for number, variant in enumerate(signature.variants()):
        symbol = kernel_symbol(index, variant)
        yield f'#line 1 "<kernel {index} variant {number}>"'
        yield from _entry(symbol, wrapper.format(type_of(variant)), signature.title)
        if signature.owner:
            yield f"JS_EXPORT const bool {symbol}_const = {symbol}_t::is_const;"


def _entry(symbol: str, runner: str, title: str) -> list[str]:
    """Exports the C++ type `runner` as an entry point."""
    return [f"using {symbol}_t = {runner};", f'JS_KERNEL_ENTRY({symbol}, {symbol}_t, "{title}");']


def class_naming(index: int, declared: ClassSignature) -> Iterator[str]:
    yield f'#line 1 "<class {index}>"'
    yield f"using js_owner_{index} = ::{declared.name};"


def class_entries(index: int, declared: ClassSignature, wrapper: str = "{}") -> Iterator[str]:
    statics = readers(list(_statics(declared.statics)))
    yield f'#line 1 "<class {index}>"'
    plain = f"js::detail::Lifetime<js_owner_{index}{statics}>"
    yield f"using js_class_{index}_t = {wrapper.format(plain)};"
    yield f'JS_CLASS_ENTRIES(js_class_{index}, js_class_{index}_t, "{declared.name}");'


def _value_naming(index: int, value: Signature) -> Iterator[str]:
    yield from forms.naming(f"value_{index}", value)
    for number, variant in enumerate(value.variants()):
        types = _OUTSIDE_NAME.sub("::", "".join(f", {CXX_TYPES[each]}" for each in variant))
        chosen = f"::js::detail::class_named<::{value.name}{types}>()"
        yield f'#line 1 "<value {index} variant {number}>"'
        yield f"using {value_symbol(index, variant)}_class = decltype({chosen});"


def _value_entries(index: int, value: Signature) -> Iterator[str]:
    for number, variant in enumerate(value.variants()):
        symbol, listed = value_symbol(index, variant), readers(parameters(value, variant))
        yield f'#line 1 "<value {index} variant {number}>"'
        way = forms.way(f"value_{index}", value)
        yield f"using {symbol}_t = js::detail::ValueLifetime<{way}, {symbol}_class{listed}>;"
        yield f'JS_VALUE_ENTRIES({symbol}, {symbol}_t, "{value.name}");'
