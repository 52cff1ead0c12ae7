"""Every form of parameter reaches the C++ function as the manual says."""

import string
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsplice as js

FAILURE = (jax.errors.JaxRuntimeError, ValueError)
SOURCE = """
void blend(float a, const float& x, float y, float& z) { z = a > 0 ? a * x : y; }
void bump(float by, float& x, int32_t& sign) { sign = x < 0; x += by; }
void strides(js::In<float, 2> a, const js::In<float, 3>& b, js::Out<int32_t, 1> out) {
  int k = 0;
  for (int i = 0; i < 2; ++i) out(k++) = a.stride(i);
  for (int i = 0; i < 3; ++i) out(k++) = b.stride(i);
  out(k) = b.size();
}
void to_rows(js::In<float, 3> a, js::Out<float, 3> out) {
  for (int b = 0; b < a.shape(0); ++b)
    for (int i = 0; i < a.shape(1); ++i)
      for (int j = 0; j < a.shape(2); ++j) out(b, i, j) = a(b, i, j) + a.data()[1];
}
void statics(float x, long long k, double r, bool on, std::string_view s, float& y) {
  y = x + k + r + on + 100 * s.size() + (s.empty() ? 0 : s.back());
}
void keywords(float a, float b, int64_t c, float& y) { y = a - b + c; }
void overloaded(float, int32_t& y) { y = 32; }
void overloaded(int32_t, int32_t& y) { y = -32; }
template <class Arg, class Out> void generic(Arg x, Out&& y) { y = 2 * x; }
float total(js::In<float, 1> x) { float s = 0; for (float v : x) s += v; return s; }
void normalise(js::Out<float, 1> x) { const float s = total(x); for (float& v : x) v /= s; }
void ticket(float, int32_t& y) { static int next = 0; y = next++; }
"""
SIGNATURES = [
    "blend(a: f32, x: f32, y: f32) -> f32",
    "bump(by: f32, x: f32) -> (x, i32)",
    "strides(a: f32[m, 3], b: f32[i, j, k].F) -> i32[6]",
    "to_rows(a: f32[..., m, n].F) -> f32[..., m, n]",
    "statics(x: f32, *, k: int, r: float, on: bool, s: str = '\"); } /* $(x) `y` \\\\') -> f32",
    "keywords(int: f32, new: f32, *, template: int = 1) -> f32",
    "overloaded(x: T) -> i32",
    "generic(x: f32) -> f32",
    "normalise(x: f32[n]) -> x",
    "ticket(x: f32) -> i32",
]


@pytest.fixture
def lib(compiler):
    macros = [f"-D{letter}=1" for letter in string.ascii_uppercase]  # None may reach our headers.
    flags = [*macros, "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    return js.native(SOURCE, *SIGNATURES, types={"T": ["f32", "i32"]}, flags=flags, parallel=False)


@pytest.mark.parametrize("count", [1, 7, 513, 1500])
def test_any_scalar_argument_may_be_broadcast(lib, count):
    full = np.random.default_rng(count).normal(size=(3, count)).astype(np.float32)
    for shared in ([], [0], [1, 2]):
        a, x, y = (row[0] if index in shared else row for index, row in enumerate(full))
        np.testing.assert_array_equal(lib.blend(a, x, y), np.where(a > 0, a * x, y))


def test_parameters(lib):
    x, sign = lib.bump(1.0, jnp.array([-2.0, 3.0]))
    assert (x.tolist(), sign.tolist()) == ([-1, 4], [1, 0])
    assert lib.strides(jnp.ones((2, 3)), jnp.ones((4, 5, 6))).tolist() == [3, 1, 1, 4, 20, 120]
    a = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    np.testing.assert_array_equal(lib.to_rows(a), a + a[0, 1, 0])
    assert lib.statics(1.0, k=-2, r=0.5, on=True, s="é0") == 0.5 + 300 + ord("0")
    assert lib.statics(0.0, k=0, r=0.0, on=False) == 1900 + ord("\\")
    assert lib.keywords(5.0, 2.0, template=4) == 7
    assert (lib.overloaded(jnp.float32(0)), lib.overloaded(jnp.int32(0))) == (32, -32)
    assert lib.generic(4.0) == 8
    assert lib.normalise(jnp.array([1.0, 3.0])).tolist() == [0.25, 0.75]


def test_a_kernel_with_state_runs_once_for_each_item(lib):
    tickets = np.asarray(lib.ticket(jnp.zeros(1000)))
    np.testing.assert_array_equal(np.sort(tickets) - tickets.min(), np.arange(1000))


def test_the_loop_is_vectorised(compiler):
    source = """
    float helper(float x) { for (int i = 0; i < 6; ++i) x = x * x + 0.25f; return x; }
    void f(float a, float x, std::string_view sign, float& y, float& z) {
      y = __builtin_sqrtf(helper(x));
      y *= sign[0];  // A char may alias whatever the loop stores.
      z = x > a ? a : y;
    }
    """
    lib = js.native(source, "f(a: f32, x: f32, *, sign: str) -> (f32, f32)")
    binary = type(lib)._code_of(lib).cpu
    code = subprocess.check_output(["objdump", "-d", binary.handle._name], text=True)
    assert "sqrtps" in code or "fsqrt\tv" in code


def test_vector_math(x64):
    source = """
    #include <jaxsplice/vector_math.h>
    template <class T> void f(T x, T& y) { y = std::log1p(std::exp(x)) + std::pow(x, std::sin(x)); }
    """
    lib = js.native(source, "f(x: T) -> T")
    for dtype in (np.float32, np.float64):
        x = np.linspace(0.1, 5, 1001, dtype=dtype)
        expected = np.log1p(np.exp(x)) + x ** np.sin(x)
        np.testing.assert_allclose(lib.f(x), expected, rtol=16 * np.finfo(dtype).eps)


def test_every_type(x64):
    names = ["bool", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "f16", "bf16", "f32"]
    dtypes = [bool, "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", jnp.bfloat16, "f4"]
    lib = js.native(
        "template <class T> void add(T x, js::In<T, 1> v, T& y) { y = x + v(1); }",
        "add(x: T, v: T[2]) -> T",
        types={"T": [*names, "f64", "c64", "c128"]},
    )
    for dtype in [*dtypes, "f8", "c8", "c16"]:
        x, v = np.array([0, 5, 100]).astype(dtype), np.array([9, 2]).astype(dtype)
        np.testing.assert_array_equal(lib.add(x, v), x + v[1], strict=True)


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", jnp.bfloat16)])
def test_half_floats_convert_as_numpy_does(name, dtype):
    lib = js.native(
        "template <class A, class B> void convert(A x, B& y) { y = x; }\n"
        f"void widen(js::{name} x, float& y) {{ convert(x, y); }}\n"
        f"void narrow(float x, js::{name}& y) {{ convert(x, y); }}",
        f"widen(x: {name}) -> f32",
        f"narrow(x: f32) -> {name}",
    )

    def bits(array):
        wide = np.asarray(array).astype(np.float32)
        return np.where(np.isnan(wide), 1, wide.view(np.uint32))

    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(bits(lib.widen(every)), bits(every))
        # Every tie lies on a multiple of 2**12, and its neighbours are one away.
        ties = np.arange(2**20, dtype=np.uint32) << 12
        floats = np.concatenate([ties, ties + 1, ties - 1]).view(np.float32)
        np.testing.assert_array_equal(bits(lib.narrow(floats)), bits(floats.astype(dtype)))


def test_200_arguments_and_rank_8():
    count = 200
    source = (
        f"void weigh({''.join(f'float x{i}, ' for i in range(count))} float& y) {{"
        f" y = {' + '.join(f'{i} * x{i}' for i in range(count))}; }}\n"
        "void pick(js::In<float, 8> a, float& y) { y = a(1, 0, 2, 1, 0, 1, 1, 2); }"
    )
    lib = js.native(
        source,
        f"weigh({', '.join(f'x{i}: f32' for i in range(count))}) -> f32",
        "pick(a: f32[a, b, 3, d, e, f, g, h].F) -> f32",
    )
    values = [np.float32(i % 3) if i % 2 else np.arange(40, dtype=np.float32) for i in range(count)]
    np.testing.assert_array_equal(lib.weigh(*values), sum(i * x for i, x in enumerate(values)))
    a = np.random.default_rng(0).random((2, 2, 3, 2, 1, 2, 2, 3), np.float32)
    assert lib.pick(a) == a[1, 0, 2, 1, 0, 1, 1, 2]


def test_debug_checks_bounds(monkeypatch):
    monkeypatch.setenv("JAXSPLICE_DEBUG", "1")
    lib = js.native(
        "void at(js::In<float, 2> a, int32_t j, float& y) { y = a(0, j); }",
        "at(a: f32[m, n], j: i32) -> f32",
    )
    assert lib.at(jnp.ones((2, 3)), 2) == 1
    for index in (3, -1):
        with pytest.raises(FAILURE, match=f"at.*index {index} is out of bounds for axis 1 .* 3"):
            lib.at(jnp.ones((2, 3)), index).block_until_ready()


def test_fast_math_does_not_change_the_process():
    js.native("void f(float x, float& y) { y = x; }", "f(x: f32) -> f32", flags="-ffast-math")
    assert (np.float32(1e-38) / np.float32(100)).view(np.uint32) > 0


def test_an_unknown_attribute_lists_the_names(lib):
    with pytest.raises(AttributeError, match=r"no 'blnd'.*blend, bump"):
        _ = lib.blnd
