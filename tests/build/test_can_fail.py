"""A kernel that cannot throw is known not to, and one that may is never taken for such."""

import ctypes
import platform
import subprocess
import sys

import pytest
from support import ROOT, run_python

import jaxsplice as js

SOURCE = """
#include <cmath>
#include <vector>
float (*volatile opaque)(float) = [](float x) { return x; };
template <class T> void arithmetic(T x, T& y) { y = std::log1p(std::exp(x)) + std::pow(x, x); }
template <class T> void sums(js::In<T, 1> x, T& y) { y = 0; for (T v : x) y += std::sin(v); }
void declared(float x, float& y) noexcept { y = opaque(x); }
void counts(js::Context&, float x, float& y) { y = x; }
void throws(float x, float& y) { if (x < 0) throw x; y = x; }
void unknown(float x, float& y) { y = opaque(x); }
void allocates(js::In<float, 1> x, float& y) { y = std::vector<float>(x.size()).at(x(0)); }
template <class T> void doubles(T x, T& y) { if (sizeof(T) == 8 && x < 0) throw x; y = x; }
struct Box { void get(float& y) const noexcept { y = 1; } };
"""
SIGNATURES = [
    *(f"{name}(x: f32) -> f32" for name in ["declared", "counts", "throws", "unknown"]),
    "arithmetic(x: T) -> T",
    "sums(x: T[n]) -> T",
    "allocates(x: f32[n]) -> f32",
    "doubles(x: T) -> T",
    "class Box()",
    "Box.get() -> f32",
]


def infallible(lib, platform="cpu"):
    return {
        " ".join([title, *(dtype.name for dtype in variant)])
        for title, kernel in type(lib)._kernels_of(lib).items()
        for variant in kernel.signature.variants()
        if not kernel.can_fail(variant, platform)
    }


@pytest.mark.parametrize("flags", ["", "-ffunction-sections -Wl,--gc-sections -s"])
def test_as_declared_or_as_the_compiler_finds(compiler, flags):
    lib = js.native(SOURCE, *SIGNATURES, flags=flags)
    generic = {f"{name} {dtype}" for name in ["arithmetic", "sums"] for dtype in ["f32", "f64"]}
    assert infallible(lib) == {"declared", "counts", "doubles f32", *generic}
    assert not infallible(lib, "cuda")


def test_bounds_checks_and_scratch_can_fail_in_any_kernel(compiler, monkeypatch):
    source = """
    void plain(float x, float& y) noexcept { y = x; }
    void takes(js::Context& c, float x, float& y) noexcept { y = *c.scratch<float>(x) = 1; }
    """
    signatures = "plain(x: f32) -> f32", "takes(x: f32) -> f32"
    assert infallible(js.native(source, *signatures)) == {"plain"}
    monkeypatch.setenv("JAXSPLICE_DEBUG", "1")
    assert not infallible(js.native(source, *signatures))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the builds are those of x86-64")
def test_a_saved_kernel_can_fail_if_any_of_its_builds_can(tmp_path):
    source = """
    void never(float x, float& y) { y = x; }
    void oldest(float x, float& y) {
    #ifndef __AVX2__
      if (x < 0) throw x;
    #endif
      y = x;
    }"""
    js.save(js.native(source, "never(x: f32) -> f32", "oldest(x: f32) -> f32"), tmp_path / "a.jsl")
    assert infallible(js.load(tmp_path / "a.jsl")) == {"never"}
    assert not infallible(js.load(ROOT / "tests/promises/0.1.0/kernels.jsl"))


def test_a_c_function_cannot_fail():
    op = js.extern("(x: f32) -> f32", ctypes.CDLL("libm.so.6").erff)
    assert not op._definition.kernel.can_fail((), "cpu")


def test_a_noexcept_kernel_that_throws_raises(compiler):
    run_python('''
    import pytest
    from support import FAILURE
    lib = js.native(
        """
        __attribute__((noinline)) void check(float x) { if (x < 0) throw js::Error("%g < 0", x); }
        void lies(float x, float& y) noexcept { check(x); y = x; }
        void takes(js::Context& c, float x, float& y) noexcept { y = *c.scratch<float>(x) = x; }
        void loops(js::Context& c, float x, float& y) noexcept {
          c.parallel_for(64, [&](int64_t) { check(x); });
          y = x;
        }
        void body(js::Context& c, float x, float& y) {
          c.parallel_for(4, [&](int64_t) noexcept { *c.scratch<float>(1) = x; check(x); });
          c.parallel_for(4, [&](int64_t, int64_t) noexcept { check(x); });
          y = x;
        }
        struct Box { void get(float x, float& y) const noexcept { check(x); y = x; } };
        """,
        *(f"{name}(x: f32) -> f32" for name in ["lies", "takes", "loops", "body", "Box.get"]),
        "class Box()",
    )
    for op in [lib.lies, lib.takes, lib.loops, lib.body, lib.Box().get] * 2:
        with pytest.raises(FAILURE, match="-1 < 0|scratch for -1|declared noexcept"):
            op(jnp.ones(3000).at[2900].set(-1)).block_until_ready()
        assert op(2.0) == 2
    ''')


def test_a_noexcept_kernel_that_throws_outside_its_parallel_region_raises():
    run_python('''
    import pytest
    from support import FAILURE
    source = """
    #include <omp.h>
    __attribute__((noinline)) void check(float x) { if (x < 0) throw js::Error("%g < 0", x); }
    void total(js::In<float, 1> x, float& y) noexcept {
      float sum = 0;
    #pragma omp parallel for reduction(+ : sum) num_threads(2)
      for (int64_t i = 0; i < x.size(); ++i) sum += x(i);
      check(y = sum);
    }"""
    total = js.native(source, "total(x: f32[n]) -> f32", flags="-fopenmp").total
    for _ in range(2):
        with pytest.raises(FAILURE, match="-8 < 0|declared noexcept"):
            total(-jnp.ones(8)).block_until_ready()
        assert total(jnp.ones(8)) == 8
    ''')


def test_a_throw_that_leaves_a_parallel_region_names_its_op():
    code = '''
import jaxsplice as js
source = """
void solve(float x) {
#pragma omp parallel num_threads(2)
  if (x < 0) throw js::Error("bad pivot");
}
void defined(float x) { solve(x); }"""
lib = js.native(source, "solve(x: f32)", "defined(x: f32)", flags="-fopenmp")
lib.defined(1.0), lib.solve(-1.0), js.sync()
'''
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert done.returncode != 0
    assert (
        "jaxsplice: solve: js::Error: bad pivot\nAn exception that leaves an OpenMP" in done.stderr
    )


def test_throws_from_where_cxx_allows_none():
    run_python(
        '''
    from support import fails
    source = """
    __attribute__((noinline)) void check(float x) { if (x < 0) throw js::Error("%g < 0", x); }
    struct Guard { float x; ~Guard() { check(x); } };
    float guarded(float x) noexcept { Guard guard{x}; return x; }
    float total(js::In<float, 1> x) {
      float sum = 0;
    #pragma omp simd reduction(+ : sum)
      for (int64_t i = 0; i <= x.size(); ++i) sum += x(i);
      return sum;
    }"""
    lib = js.native(source, "guarded(x: f32) -> f32", "total(x: f32[n]) -> f32")
    fails(lib.guarded, -1.0, match="-1 < 0|declared noexcept")
    fails(lib.total, jnp.ones(4), match="index 4")
    ''',
        env={"JAXSPLICE_DEBUG": "1"},
    )
