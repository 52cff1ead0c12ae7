"""Every row of the signature table, its errors and its limits."""

import contextlib
import math
import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxsplice as js
from jaxsplice._signature import DType, Statics, parse, parse_class


def ones(signature, **options):
    def fill(*args, out, **statics):
        for each in out if isinstance(out, tuple) else [out]:
            each[...] = 1

    return js.host(signature, out=True, **options)(fill)


@pytest.mark.parametrize("dtype", DType, ids=lambda dtype: dtype.name)
def test_every_type_reaches_python_and_cxx_unchanged(dtype, x64, every_type):
    x = np.arange(6).reshape(2, 3).astype(dtype.value)
    flip = js.host(f"(x: {dtype.name}[n]) -> {dtype.name}[n]")(lambda x: x[::-1])
    for op in (flip, every_type.flip):
        np.testing.assert_array_equal(np.asarray(op(x)), x[:, ::-1], strict=True)


@pytest.fixture(scope="module")
def every_type():
    return js.native(
        """template <class T> void flip(js::In<T, 1> x, js::Out<T, 1> y) {
             for (int64_t i = 0; i < x.size(); ++i) y(i) = x(x.size() - 1 - i);
           }""",
        "flip(x: T[n]) -> T[n]",
        types={"T": list(DType.__members__)},
        flags=["-O0"],
    )


@pytest.mark.parametrize(
    ("signature", "shapes", "statics", "expected"),
    [
        ("(a: f32[m, n], x: f32[n]) -> f32[m]", [(5, 2, 3), (7, 1, 3)], {}, "float32[7,5,2]"),
        ("(x: f32[n, 3]) -> i32", [(4, 3)], {}, "int32[]"),
        ("(x: T[n]) -> T.complex[n // 2 + 1]", [(9,)], {}, "complex64[5]"),
        ("(x: T[m, n]) -> T[min(m, n), max(m - 3, 0, 1) * 2]", [(2, 5)], {}, "float32[2,2]"),
        ("(x: T[n], *, k: int = 3) -> T[k, n]", [(2,)], {}, "float32[3,2]"),
        ("(x: T[n], *, k: int = 3) -> T[k, n]", [(2,)], {"k": np.int8(0)}, "float32[0,2]"),
        ("(e: T[n + 1], c: T[n]) -> T[n]", [(3,), (2,)], {}, "float32[2]"),
        ("(x: T[..., n], s: T) -> T[..., 2]", [(4, 5, 3), ()], {}, "float32[4,5,2]"),
        ("def f(x: T, /) -> bool:", [()], {}, "bool[]"),
    ],
)
def test_result_types(signature, shapes, statics, expected):
    result = ones(signature)(*map(jnp.zeros, shapes), **statics)
    assert str(jax.typeof(result)) == expected
    assert result.all()


def test_type_variables(x64):
    op = ones("(z: T.complex, x: T) -> (T.real, T.complex)")
    assert [r.dtype for r in op(np.complex64(1), 2)] == ["float32", "complex64"]
    assert [r.dtype for r in op(1j, 2)] == ["float64", "complex128"]
    either = ones("(x: T) -> T", types={"T": ["f32", np.int32]})
    assert [either(x).dtype for x in (1, 1.0, True)] == ["int32", "float32", "int32"]


def test_statics_arrive_as_python_values_and_never_share_a_cache_entry():
    seen = []

    @js.host("(x: f32, *, k: int = -3, s: float = 1, on: bool = False, t: str = 'é\\0;') -> f32")
    def op(x, **statics):
        seen.append(statics)
        return np.copysign(x, statics["s"])

    assert [op(1.0), op(x=1.0, s=0.0), op(1.0, s=-0.0)] == [1, 1, -1]
    assert repr(seen[0]) == repr({"k": -3, "s": 1.0, "on": False, "t": "é\0;"})


def test_statics_that_a_kernel_can_tell_apart_have_different_keys():
    def payload_nan():
        return struct.unpack("d", struct.pack("Q", 0x7FF8_0000_0000_0001))[0]

    values = [math.nan, -math.nan, payload_nan(), 0.0, -0.0, 0, False, 1, 1.0, True, "1", "nan"]
    values += [Statics({"k": math.nan}).key.removeprefix("k="), "1, j=2"]
    statics = [Statics({"k": value}) for value in values] + [Statics({"k": 1, "j": 2})]
    assert len({each.key for each in statics}) == len(set(statics)) == len(statics)
    assert Statics({"k": payload_nan()}) in set(statics)


def test_weak_values_adapt_and_others_do_not():
    op = js.host("add(x: f16, i: u8) -> f16")(lambda x, i: x + i)
    assert [op(1, 2), jax.jit(op)(1.0, 2), op(jnp.asarray(2.0), True)] == [3, 3, 3]
    for args, message in [
        ((jnp.ones(()), 1), r"add: 'x' is f32, but needs f16.*astype\('float16'\)"),
        ((1.0, 1.0), "'i' is a weakly typed f32, but needs u8"),
        ((1.0, 300), "'i' is 300, which does not fit in uint8"),
        ((1.0, np.int64(1)), "'i' is i64, but needs u8"),
        (([1.0], 1), "'x' must be an array or a number, not list"),
    ]:
        with pytest.raises(js.SignatureError, match=message):
            op(*args)


def test_64_bit_types_name_the_flag():
    for op, x in [(ones("(x: f64) -> f32"), 1.0), (ones("(x: T) -> T"), np.ones(2))]:
        with pytest.raises(js.SignatureError, match="jax_enable_x64"):
            op(x)


@pytest.mark.parametrize(
    ("shapes", "statics", "message"),
    [
        ([(2, 4), (3,)], {}, r"matvec: 'x' has n=3, but 'a' has n=4 \(a: T\[2, n\], x: T\[n\]\)"),
        ([(4,), (4,)], {}, r"'a' has shape \(4,\), but needs at least 2 axes"),
        ([(3, 4), (4,)], {}, "'a' has size 3 on axis 0, but needs 2"),
        ([(5, 2, 4), (6, 4)], {}, r"'x' has batch shape \(6,\), .* broadcast with \(5,\)"),
        ([(2, 4)], {}, "'x' is missing"),
        ([(2, 4), (4,), ()], {}, "takes 2 array arguments, but got 3; static values are passed by"),
        ([(2, 4), (4,)], {"k": 0}, "divides by zero"),
        ([(2, 4), (4,)], {"k": -1}, "negative shape"),
        ([(2, 4), (4,)], {"k": 1.5}, "static 'k' must be a Python int"),
        ([(2, 4), (4,)], {"k": jnp.int32(1)}, r"write np.asarray\(k\).tolist"),
        ([(2, 4), (4,)], {"k": 2**63}, "64 bits"),
        ([(2, 4), (4,)], {"k": 2**60}, "past the limit"),
        ([(1,) * 32 + (2, 4), (4,)], {}, "exceed 32"),
        ([(2, 4), (4,)], {"j": 1}, "unexpected keyword 'j'"),
    ],
)
def test_call_errors_come_at_trace_time(shapes, statics, message):
    op = ones("matvec(a: T[2, n], x: T[n], *, k: int = 1) -> T[k + n // k]")
    with pytest.raises(js.SignatureError, match=message):
        jax.eval_shape(lambda: op(*(np.ones(shape, np.float32) for shape in shapes), **statics))


@pytest.mark.parametrize(
    ("signature", "message"),
    [
        ("(x: float32)", "did you mean f32"),
        ("(x: f32, k: int)", r"goes after a '\*'"),
        ("(x)", "needs a type"),
        ("(x: f32[n] = 1)", "only an argument of one number"),
        ("(x: f32, x: f32)", "declared twice"),
        ("(*xs: f32)", "not allowed"),
        ("(x: f32) -> f32[n]", "nothing gives the size 'n'"),
        ("(x: f32) -> T", "nothing decides"),
        ("(x: f32[n]) -> f32[n / 2]", "not a size"),
        ("(x: f32[n, ...])", "only be the first axis"),
        ("(x: f32[...]) -> f32", "needs it too"),
        ("(x: f32[n]) -> (x, x)", "returned twice"),
        ("(x: f32[k], *, k: float)", "must be an int"),
        ("(x: f32, *, k: int = print('run'))", "must be a literal"),
        ("(x: f32): pass\nimport os\ndef g()", "one def header"),
        ("(x: f32[n]", "not a Python def header"),
        ("(x: f32[" + "1 + " * 5000 + "1])", "nests more than"),
        ("(x: f32[" + "(" * 5000 + "1" + ")" * 5000 + "])", "nest"),
        ("(x: f32[" + "1," * 33 + "])", "more than 32 axes"),
        ("(" + " " * 70000 + ")", "longer than"),
    ],
    ids=lambda text: text[:30],
)
def test_malformed_signatures(signature, message):
    with pytest.raises(js.SignatureError, match=message):
        js.host(signature)


WORDS = "f ( ) [ ] , : * = -> . ... x n k T f32 int str F real min // - 0 1e999 'a' # \n \0 é"
FORMS = [
    "f ( x : T [ ... , n ] . F , y : f32 , * , k : int = 7 )"
    " -> ( T . real [ ... , min ( n , k ) // 7 ] , )",
    "class f ( n : int = 7 , * , k : str = 'a' )",
]


@settings(max_examples=1000)
@given(
    st.sampled_from(FORMS),
    st.lists(st.tuples(st.integers(0, 50), st.sampled_from(["", *WORDS.split(" ")])), max_size=4),
)
def test_fuzzed_signatures_are_refused_or_read_consistently(form, edits):
    words = form.split()
    for position, word in edits:
        words[position % len(words)] = word
    read = parse_class if form.startswith("class") else parse
    first = None
    with contextlib.suppress(js.SignatureError):
        first = read(" ".join(words))
    assert first is None or read(first.text) == first
