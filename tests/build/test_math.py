"""`math=`: the vectorising <cmath> against the C library's long double functions."""

import ctypes
import errno
import functools
import os
import subprocess

import jax
import numpy as np
import pytest

import jaxsplice as js

UNARY = (
    *("exp", "exp2", "expm1", "sinh", "cosh", "tanh", "erf", "erfc", "cbrt"),
    *("log", "log2", "log10", "log1p", "asinh", "acosh", "atanh"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
)
FUNCTIONS = (*UNARY, "pow", "atan2", "hypot")
COUNT = int(os.environ.get("JAXSPLICE_MATH_POINTS", 6000))

# XLA's threads flush subnormal numbers to zero, so these kernels run in the default mode.
TEMPLATE = """
#include <cfenv>
#include <cmath>
struct DefaultMode {
  DefaultMode() { std::fegetenv(&saved), std::fesetenv(FE_DFL_ENV); }
  ~DefaultMode() { std::fesetenv(&saved); }
  std::fenv_t saved;
};
#define CASES %s
template <class T> __attribute__((noinline))
void loop(int64_t which, int64_t n, const T* __restrict a, const T* __restrict b, T* __restrict out,
          T* __restrict rest) {
  %s
  switch (which) { CASES }
}
template <class T>
void apply(int32_t which, js::In<T, 1> x, js::In<T, 1> y, js::Out<T, 1> out, js::Out<T, 1> rest) {
  const DefaultMode mode;
  loop(which, x.size(), x.data(), y.data(), out.data(), rest.data());
}
"""
CASES = " ".join(
    f"case {k}: EACH(std::{name}({'x' if name in UNARY else 'x, y'}));"
    for k, name in enumerate(FUNCTIONS)
)
OURS = """
  #define EACH(call) for (int64_t i = 0; i < n; ++i) { T x = a[i], y = b[i]; out[i] = call; } break
"""
# The second result is what rounding the first lost, in units of its last place.
EXACT = """
  #define EACH(call) for (int64_t i = 0; i < n; ++i) { long double x = a[i], y = b[i], z = call; \\
    const T size = std::abs(out[i] = z); \\
    rest[i] = (z - out[i]) / (std::nextafter(size, T(INFINITY)) - size); } break
"""
SIGNATURE = "apply(which: i32, x: T[n], y: T[n]) -> (T[n], T[n])"


@functools.cache
def points(name, dtype):
    """Every size, the ranges where formulas change, and all pairs of special values."""
    random, info = np.random.default_rng(0), np.finfo(dtype)
    edges = [0, 0.5, 1, 2, 3, 2.5, 1 - info.epsneg, 1 + info.eps, 2.0**60, 1 / info.eps + 1]
    edges += [info.smallest_subnormal, info.tiny, info.max, np.inf, np.nan, np.log(info.max)]
    edges = np.array([*edges, *np.negative(edges)], dtype)

    def draw():
        signs = random.choice([-1, 1], COUNT)
        return [
            random.integers(0, 256, COUNT * info.bits // 8, np.uint8).view(dtype),
            *(random.uniform(-most, most, COUNT) for most in (1, 4, 30, 110, 750)),
            signs * 2 ** random.uniform(-70, 70, COUNT),
            signs * (1 + random.choice([-1, 1], COUNT) * 2 ** random.uniform(-53, 0, COUNT)),
            np.round(2 ** random.uniform(0, 40, COUNT)) * (np.pi / 2),
        ]

    with np.errstate(all="ignore"):
        x, y = (np.concatenate([each.astype(dtype) for each in draw()]) for _ in range(2))
        if name == "pow":  # Powers across the whole range, and whole ones of negative numbers.
            y = (random.uniform(-1.1, 1.1, x.size) * np.log(info.max) / np.log(abs(x))).astype(
                dtype
            )
            x, y = np.concatenate([abs(x), x]), np.concatenate([y, np.round(y)])
    # No float or double is nearer to a multiple of pi / 2 than this.
    nearest = np.array([16367173 * 2.0**72 if info.bits == 32 else 6381956970095103 * 2.0**797])
    pairs = [each.ravel() for each in np.meshgrid(edges, edges)]
    return [
        np.concatenate([a, b, nearest.astype(dtype)]) for a, b in zip((x, y), pairs, strict=True)
    ]


@functools.cache
def exact(name, dtype):
    lib = js.native(TEMPLATE % (CASES, EXACT), SIGNATURE, math="strict")
    return list(map(np.asarray, lib.apply(FUNCTIONS.index(name), *points(name, dtype))))


def errors(found, nearest, rest):
    """In units of the last place. A NaN, an infinity or a zero's sign must be right."""
    np.testing.assert_array_equal(np.isnan(found), np.isnan(nearest))
    found, nearest, rest = (each[~np.isnan(nearest)] for each in (found, nearest, rest))
    np.testing.assert_array_equal(np.signbit(found), np.signbit(nearest))
    np.testing.assert_array_equal(np.isinf(found), np.isinf(nearest))
    found, nearest, rest = (each[np.isfinite(nearest)] for each in (found, nearest, rest))
    with np.errstate(over="ignore"):
        return np.abs((found - nearest) / np.spacing(np.abs(nearest)) - rest)


@pytest.mark.parametrize("math", ["vector", "fast"])
def test_every_function_is_within_4_ulp_wherever_the_item_is(math, compiler, x64):
    apply = js.native(TEMPLATE % (CASES, OURS), SIGNATURE, math=math).apply
    for dtype in (np.float32, np.float64):
        worst = {}
        for which, name in enumerate(FUNCTIONS):
            x, y = points(name, dtype)
            found = np.asarray(apply(which, x, y)[0])
            worst[name] = float(errors(found, *exact(name, dtype)).max())
            one_by_one = np.asarray(apply(which, x[:, None], y[:, None])[0])[:, 0]
            np.testing.assert_array_equal(found, one_by_one, err_msg=name)
        print({name: round(error, 2) for name, error in worst.items()})
        assert max(worst.values()) <= 4, worst


def test_answers_that_the_type_can_hold_are_exact(x64):
    apply = js.native(TEMPLATE % (CASES, OURS), SIGNATURE).apply
    whole, small = np.arange(1, 201), np.arange(11)
    bases, powers = (each.ravel() for each in np.meshgrid(np.arange(-10, 11), np.arange(8)))
    cases = [
        ("pow", bases, powers, bases**powers),
        ("pow", whole**2, 0.5, whole),
        ("cbrt", whole**3, 0, whole),
        ("hypot", 3 * whole, 4 * whole, 5 * whole),
        ("log10", 10**small, 0, small),
        ("log2", 2**small, 0, small),
        ("exp2", small, 0, 2**small),
        *((name, [0], 0, 1) for name in ("exp", "cos", "cosh", "erfc")),
    ]
    for dtype in (np.float32, np.float64):
        for name, x, y, expected in cases:
            x, y = (each.astype(dtype) for each in np.broadcast_arrays(x, y))
            np.testing.assert_array_equal(apply(FUNCTIONS.index(name), x, y)[0], expected, name)


PLAIN = """
#include <math.h>
#include <cmath>
template <class T> T sigmoid(T x) { return 1 / (1 + std::exp(-x)); }
template <class T> void f(T x, T w, T& y, T& z) {
  const T t = x * w, u = w * sigmoid(x);
  y = (x > 0 ? t + 1 : t - x) + std::log1p(std::exp(x)) * u + x * x * w + 3 * x;
  z = std::sin(x) * std::cos(x) + T(pow(fabs(x), 1.5)) * w + std::pow(x, 2) * x + t;
}
"""


def disassembled(lib):
    binary = type(lib)._code_of(lib).cpu
    return subprocess.check_output(["objdump", "-d", binary.handle._name], text=True)


@pytest.mark.parametrize("math", ["vector", "fast"])
def test_a_plain_kernel_vectorises_and_ignores_its_place(math, compiler, x64):
    lib = js.native(PLAIN, "f(x: T, w: T) -> (T, T)", math=math)
    code = disassembled(lib)
    assert not any(f"<{name}" in code for name in ("exp", "sin", "cos", "log1p", "pow"))
    assert ("divps" in code and "divpd" in code) or "fdiv\tv" in code
    for dtype in (np.float32, np.float64):
        x, w = np.random.default_rng(0).normal(size=(2, 2001)).astype(dtype)
        y, z = lib.f(x, w)
        t, tolerance = x * w, 64 * np.finfo(dtype).eps
        smooth = np.logaddexp(0, x) * w / (1 + np.exp(-x)) + x * t + 3 * x
        np.testing.assert_allclose(y, np.where(x > 0, t + 1, t - x) + smooth, 0, 8 * tolerance)
        expected = np.sin(2 * x) / 2 + abs(x) ** 1.5 * w + x**3 + t
        np.testing.assert_allclose(z, expected, tolerance, tolerance)
        alone = jax.lax.map(lambda pair: lib.f(*pair), (x, w))
        np.testing.assert_array_equal(alone, (y, z))


def test_strict_gives_the_c_librarys_results(compiler, x64):
    source = "#include <cmath>\nvoid f(float x, float& y) { y = std::log1p(std::exp(x)); }"
    x = np.linspace(-20, 20, 5001, dtype=np.float32)
    exp, log1p = (
        js.extern("(x: f32) -> f32", ctypes.CDLL("libm.so.6")[f]) for f in ("expf", "log1pf")
    )
    strict, vector = (js.native(source, "f(x: f32) -> f32", math=m).f for m in ("strict", "vector"))
    np.testing.assert_array_equal(strict(x), log1p(exp(x)))
    assert (vector(x) != strict(x)).any()


def test_only_fast_reorders_a_sum(compiler):
    source = """
    void total(js::In<float, 1> x, float& y) {
      y = 0;
      for (int64_t i = 0; i < x.size(); ++i) y += x(i);
    }
    """
    x = np.random.default_rng(0).normal(size=(50, 1001)).astype(np.float32)
    x[0, 5], x[1, 7], x[2, :2] = np.nan, np.inf, (np.inf, -np.inf)
    with np.errstate(invalid="ignore"):
        in_order = np.cumsum(x, axis=1)[:, -1]
    vector, fast = (
        js.native(source, "total(x: f32[n]) -> f32", math=m).total for m in ("vector", "fast")
    )
    np.testing.assert_array_equal(vector(x), in_order)
    np.testing.assert_allclose(fast(x), in_order, atol=1e-3)
    assert (fast(x)[3:] != in_order[3:]).any()
    np.testing.assert_array_equal(fast(x), [fast(row) for row in x])


def test_other_uses_of_cmath_still_build(compiler):
    source = """
    #define square 4
    #define rest oops
    extern "C" {
    #include <math.h>
    }
    #include <algorithm>
    #include <complex>
    #include <random>
    #include <valarray>
    #ifndef __clang__
    static_assert(std::exp(0.0f) == 1 && std::pow(2.0, 3.0) == 8);
    #endif
    #if !__has_builtin(__builtin_expf)
    #error
    #endif
    double (*const pointer)(double) = std::exp;
    void f(float x, float& y) {
      const std::valarray<float> many(x, square);
      y = pointer(x) + std::log(many).sum() + std::abs(std::exp(std::complex<float>(0, x)));
    }
    """
    np.testing.assert_allclose(js.native(source, "f(x: f32) -> f32").f(2.0), 11.161645, 1e-6)


def test_cmath_builds_without_builtins():
    source = "#include <cmath>\nvoid f(float x, float& y) { y = std::exp(x); }"
    f = js.native(source, "f(x: f32) -> f32", flags=["-fno-builtin"]).f
    np.testing.assert_allclose(f(1.0), np.e, 1e-6)


def test_a_flag_that_asks_for_errno_gets_it(compiler):
    source = """
    #include <cerrno>
    #include <cmath>
    void f(float x, float& y, int32_t& code) { errno = 0, y = std::log(x), code = errno; }
    """
    f = js.native(source, "f(x: f32) -> (f32, i32)", flags=["-fmath-errno"]).f
    assert f(np.float32([-1, 0, 1]))[1].tolist() == [errno.EDOM, errno.ERANGE, 0]


@pytest.mark.parametrize("compiler", ["g++"], indirect=True)
def test_a_flag_that_allows_other_rounding_modes_keeps_the_accuracy(compiler):
    source = """
    #include <cfenv>
    #include <cmath>
    void f(float x, float& y) {
      volatile float value = x;
      std::fesetround(FE_UPWARD), value = std::exp(value), std::fesetround(FE_TONEAREST);
      y = value;
    }
    """
    f = js.native(source, "f(x: f32) -> f32", flags=["-frounding-math"]).f
    x = np.linspace(-5, 5, 1001, dtype=np.float32)
    np.testing.assert_array_max_ulp(f(x), np.exp(x.astype(float)).astype(x.dtype), 4)


def test_a_source_without_cmath_keeps_its_names():
    source = "const float log = 3; void exp(float x, float& y) { y = log * x; }"
    assert js.native(source, "exp(x: f32) -> f32").exp(2.0) == 6


def test_an_unknown_choice_lists_the_others():
    with pytest.raises(js.BuildError, match="'vector', 'strict', 'fast', not 'quick'"):
        js.native("void f(float&) {}", "f() -> f32", math="quick")


OWN_ERF = 'extern "C" double erf(double x) noexcept { return 100 + x; }\n'
CALLS_ERF = "void f(float x, float& y) { y = erf(double{x}); }"


def test_a_users_own_function_is_not_replaced(compiler, tmp_path, make_library):
    (tmp_path / "erf.cc").write_text(OWN_ERF)
    archive = make_library(tmp_path / "libown.a", "double erf(double x) { return 100 + x; }")
    for own, options in [
        (OWN_ERF, {}),
        ("", {"sources": [tmp_path / "erf.cc"]}),
        ("", {"libraries": [archive]}),
    ]:
        lib = js.native(f"#include <math.h>\n{own}{CALLS_ERF}", "f(x: f32) -> f32", **options)
        assert lib.f(2.0) == 102


def test_a_source_that_cannot_inline_ours_gets_the_c_librarys():
    source = "#include <cmath>\n" + CALLS_ERF
    lib = js.native(source, "f(x: f32) -> f32", flags=["-fsingle-precision-constant"])
    np.testing.assert_allclose(lib.f(0.5), 0.5204998778, 1e-6)
