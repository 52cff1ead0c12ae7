"""The calling convention of `js.extern`: checks a prototype against it, and builds the caller."""

from dataclasses import dataclass

from jaxsplice._build.binary.from_source import build_and_load
from jaxsplice._build.compile import glue
from jaxsplice._build.declarations import Declarations
from jaxsplice._build.request import Request
from jaxsplice._build.source import Source
from jaxsplice._errors import SignatureError
from jaxsplice._extern.prototype import DEFAULT_RESTYPE, VOID, CType, Foreign, plain_char
from jaxsplice._signature import ArraySpec, DType, Signature
from jaxsplice._signature.sizes import names_in
from jaxsplice._signature.types import REAL_OF

_STATIC_TYPES = {int: DType.i64, float: DType.f64, bool: DType.bool}
_BATCH = "batch size"


@dataclass(frozen=True)
class Slot:
    """One parameter of the C function."""

    name: str
    type: CType
    value: str  # In terms of the caller's own parameters: p0, p1 and so on.
    is_size: bool = False


def _by_value(dtype: DType) -> CType:
    return CType(glue.CXX_TYPES[dtype], dtype)


def _returned(signature: Signature) -> ArraySpec | None:
    """The result that is the C function's return value: a lone scalar."""
    if len(signature.results) == 1:
        (result,) = signature.results
        if not (result.sizes or result.takes_batch) and result.in_place is None:
            return result
    return None


def _slots(signature: Signature) -> list[Slot]:
    """The parameters that the C function must have, in order."""
    updated = {result.in_place for result in signature.results}
    fresh = [result for result in signature.results if result.in_place is None]
    slots: list[Slot] = []

    def add_array(array: ArraySpec, written: bool) -> None:
        dtype, own = signature.dtype(array, ()), f"p{len(slots)}"
        is_view = bool(array.sizes or array.takes_batch)
        if not (is_view or written):
            slots.append(Slot(array.name, _by_value(dtype), own))
            return
        pointer = CType(f"{'' if written else 'const '}{glue.CXX_TYPES[dtype]}*", dtype, True)
        slots.append(
            Slot(array.name or "result", pointer, f"{own}.data()" if is_view else f"&{own}")
        )

    for index, array in enumerate(signature.arguments):
        add_array(array, index in updated)
    for static in signature.statics:
        own = f"p{len(slots)}"
        if static.type is str:
            text = CType("const char*", plain_char(), pointer=True)
            slots.append(Slot(static.name, text, f"std::string({own}).c_str()"))
        else:
            slots.append(Slot(static.name, _by_value(_STATIC_TYPES[static.type]), own))
    if _returned(signature) is None:
        for array in fresh:
            add_array(array, True)
    sizes = _sizes(signature).items()
    return slots + [Slot(name, _by_value(DType.i64), value, True) for name, value in sizes]


def _sizes(signature: Signature) -> dict[str, str]:
    """Each named size, and `...`, in order of first appearance, with where to read it."""
    first = len(signature.arguments)
    known = {each.name: f"p{first + index}" for index, each in enumerate(signature.statics)}
    order: list[str] = []
    for index, array in enumerate(signature.arguments + signature.results):
        for axis, size in enumerate((_BATCH, *array.sizes) if array.takes_batch else array.sizes):
            order += names_in(size)
            if isinstance(size, str) and index < first:
                known.setdefault(size, f"p{index}.shape({axis})")
    return {name: known[name] for name in order}


def _returns(signature: Signature) -> CType:
    result = _returned(signature)
    return VOID if result is None else _by_value(signature.dtype(result, ()))


def _fits(wanted: CType, given: CType, is_size: bool = False) -> bool:
    if given.foreign or (wanted.void, wanted.pointer) != (given.void, given.pointer):
        return False
    allowed = {None, wanted.element, DType.u64 if is_size else None}
    if wanted.pointer and wanted.element:
        # C has no 16-bit floats, often writes complex numbers as pairs, and bytes as chars.
        as_stored = {DType.f16: DType.u16, DType.bf16: DType.u16, DType.u8: plain_char(), **REAL_OF}
        allowed.add(as_stored.get(wanted.element))
    return given.element in allowed


def check(signature: Signature, function: Foreign) -> None:
    """Refuses a signature that C cannot have, or that differs from the function's prototype."""
    if signature.variables or signature.owner:
        raise SignatureError(
            f"{signature.title}: js.extern binds one plain C function, so its signature has no"
            " class and no type variable; write a type such as f64"
        )
    if signature.regroups or any(static.type is tuple for static in signature.statics):
        raise SignatureError(
            f"{signature.title}: a plain C function takes no record, optional, key or tuple; call"
            " it from a kernel in js.native"
        )
    slots, returns = _slots(signature), _returns(signature)
    for kind in [returns, *(slot.type for slot in slots)]:
        if kind.element in (DType.f16, DType.bf16) and not kind.pointer:
            raise SignatureError(
                f"{signature.title}: C cannot pass {kind.element.name} by value; use an array,"
                f" {kind.element.name}[1]"
            )
    if problem := _difference(slots, returns, function):
        wanted = ", ".join(f"{slot.type.text} {slot.name.replace(' ', '_')}" for slot in slots)
        given = ", ".join(each.text for each in function.parameters or ())
        raise SignatureError(
            f"{signature.title}: the function's prototype does not match the signature: {problem}\n"
            f"  signature: {signature}\n"
            f"  expected:  {returns.text} ({wanted})\n"
            f"  found:     {function.returns.text if function.returns else '?'}"
            f" ({'?' if function.parameters is None else given})\n"
            "To adapt a function with other parameters, call it from a kernel in js.native"
        )


def _difference(slots: list[Slot], returns: CType, function: Foreign) -> str | None:
    if function.parameters is not None:
        if len(function.parameters) != len(slots):
            return f"it takes {len(function.parameters)} parameters, not {len(slots)}"
        for slot, given in zip(slots, function.parameters, strict=True):
            if not _fits(slot.type, given, slot.is_size):
                return f"'{slot.name}' is {given.text}, not {slot.type.text}"
    if returns.void and function.returns is DEFAULT_RESTYPE:
        return None
    if function.returns is not None and not _fits(returns, function.returns):
        return f"it returns {function.returns.text}, not {returns.text}"
    return None


def build_caller(signature: Signature, function: Foreign) -> tuple[str, int]:
    """The key and address of a kernel that calls JsCall::data. Like prototypes share one."""
    parameters, slots = glue.parameters(signature, ()), _slots(signature)
    own = "".join(f", {each.declared} p{index}" for index, each in enumerate(parameters))
    if function.dispatches:
        slots.append(Slot("skip_dispatch", CType("int"), "0"))
    types = ", ".join(slot.type.text for slot in slots)
    values = ", ".join(slot.value for slot in slots)
    store = "" if _returned(signature) is None else f"p{len(parameters) - 1} = "
    needs = {"complex": "std::complex", "string": "std::string"}
    source = "".join(f"#include <{header}>\n" for header, name in needs.items() if name in own) + (
        f"static void forward(void* function{own}) {{\n"
        f"  {store}reinterpret_cast<{_returns(signature).text} (*)({types})>(function)({values});\n"
        "}\n"
        "#include <jaxsplice/glue.h>\n"
        "JS_FUNCTION(Forward, forward);\n"
        "JS_EXPORT int js_extern(JsCall* call) {\n"
        '  return js::detail::guarded(call->context, "a function of js.extern", [&] {\n'
        f"    return js::detail::run<Forward, js::detail::Data{glue.readers(parameters)}>(*call);\n"
        "  });\n"
        "}\n"
    )
    # The request declares no signature, and so would be built as if no array could have `.F`.
    request = Request(Declarations((), ()), Source(source), flags=("-UJS_ROW_MAJOR_ONLY",))
    binary = build_and_load(request).binary
    return binary.key, binary.address("js_extern")
