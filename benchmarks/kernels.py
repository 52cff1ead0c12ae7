"""Untuned kernels, as the manual writes them, against the same work in jitted JAX."""

import os
import shutil
from collections.abc import Callable
from unittest import mock

import harness
import jax
import jax.numpy as jnp
import numpy as np

import jaxsplice as js

SCALARS = """
#include <cmath>
template <class T> void softplus(T x, T& y) { y = std::log1p(std::exp(x)); }
template <class T> void turn(T x, T& s, T& c) { s = std::sin(x), c = std::cos(x); }
template <class T> void gelu(T x, T& y) { y = x * (1 + std::erf(x * T(M_SQRT1_2))) / 2; }
template <class T> void blend(T x, T w, T& y) { y = x * w + 1; }
template <class T> void axpy(T a, T x, T y, T& z) { z = a * x + y; }
"""
ARRAYS = """
#include <cmath>
template <class T> void matmul(js::In<T, 2> a, js::In<T, 2> b, js::Out<T, 2> c) {
  for (int64_t i = 0; i < c.shape(0); ++i)
    for (int64_t j = 0; j < c.shape(1); ++j) {
      c(i, j) = 0;
      for (int64_t k = 0; k < a.shape(1); ++k) c(i, j) += a(i, k) * b(k, j);
    }
}
template <class T> void matvec(js::In<T, 2> a, js::In<T, 1> x, js::Out<T, 1> y) {
  for (int64_t i = 0; i < a.shape(0); ++i) {
    y(i) = 0;
    for (int64_t j = 0; j < a.shape(1); ++j) y(i) += a(i, j) * x(j);
  }
}
template <class T> void matvecs(js::In<T, 3> a, js::In<T, 2> x, js::Out<T, 2> y) {
  for (int64_t b = 0; b < x.shape(0); ++b)
    for (int64_t i = 0; i < a.shape(1); ++i) {
      y(b, i) = 0;
      for (int64_t j = 0; j < a.shape(2); ++j) y(b, i) += a(b, i, j) * x(b, j);
    }
}
template <class T> void outer(js::In<T, 1> g, js::In<T, 1> x, js::Out<T, 2> a) {
  for (int64_t i = 0; i < g.size(); ++i)
    for (int64_t j = 0; j < x.size(); ++j) a(i, j) = g(i) * x(j);
}
void rms_norm(js::In<float, 1> x, double eps, js::Out<float, 1> y) {
  float sum = 0;
  for (float value : x) sum += value * value;
  const float scale = 1 / std::sqrt(sum / x.size() + eps);
  for (int64_t i = 0; i < x.size(); ++i) y(i) = x(i) * scale;
}
"""
ARRAY_SIGNATURES = (
    "matmul(a: T[m, k], b: T[k, n]) -> T[m, n]",
    "matvec(a: T[m, n], x: T[n]) -> T[m]",
    "matvecs(a: T[..., m, n], x: T[..., n]) -> T[..., m]",
    "outer(g: T[m], x: T[n]) -> T[m, n]",
    "rms_norm(x: f32[n], *, eps: float = 1e-6) -> f32[n]",
)
UNEVEN = """
void walk(int32_t steps, float& y) {
  y = 0;
  for (int32_t i = 0; i < steps; ++i) y = 0.5f * y + 1;
}
void by_hand(js::Context& context, js::In<int32_t, 1> steps, js::Out<float, 1> y) {
  context.parallel_for(y.size(), 4, [&](int64_t i) { walk(steps(i), y(i)); });
}
"""
MILLION = 2**20
Function = Callable[..., object]
random = np.random.default_rng(0)


def normal(*shape: int, dtype: type = np.float32) -> jax.Array:
    return jnp.asarray(random.normal(size=shape), dtype)


def against(
    case: str, ours: Function, peers: dict[str, Function], *args: object, at_most: float | None
) -> None:
    """Checks that each peer agrees with us, and reports against the fastest."""
    jitted = {name: jax.jit(each) for name, each in {"": ours, **peers}.items()}
    for name in peers:
        found, expected = (np.asarray(jitted[each](*args), np.float32) for each in ("", name))
        np.testing.assert_allclose(found, expected, atol=2e-3 * abs(expected).max())
    works = {name: lambda each=each: each(*args) for name, each in jitted.items()}
    harness.compare(case, works.pop(""), works, at_most=at_most, rounds=21)


def functions() -> None:
    x = normal(4 * MILLION)
    for compiler, title in (("g++", "GCC"), ("clang++", "Clang")):
        if not shutil.which(compiler):
            harness.missing(f"<cmath> with {title}", compiler)
            continue
        with mock.patch.dict(os.environ, CXX=compiler):
            lib = js.native(
                SCALARS, "softplus(x: T) -> T", "turn(x: T) -> (T, T)", "gelu(x: T) -> T"
            )
        cases = {
            "softplus": (lib.softplus, jax.nn.softplus),
            "sin and cos": (lib.turn, lambda x: (jnp.sin(x), jnp.cos(x))),
            "GELU": (lib.gelu, lambda x: jax.nn.gelu(x, approximate=False)),
        }
        for name, (ours, theirs) in cases.items():
            against(f"{name}, 4M floats, {title}", ours, {"JAX": theirs}, x, at_most=1)


def broadcasts() -> None:
    blend = js.native(SCALARS, "blend(x: T, w: T) -> T").blend
    for left, right in ("N,1", "1,3"), ("N,3", "3,"), ("N,3", "N,1"), ("N,16", "16,"):
        n = MILLION // 4 if "16" in left else MILLION
        shapes = (
            [n if s == "N" else int(s) for s in each.split(",") if s] for each in (left, right)
        )
        case, peer = f"scalars on ({left}) and ({right})", {"JAX": lambda x, w: x * w + 1}
        against(case, blend, peer, *(normal(*shape) for shape in shapes), at_most=1.5)


def small_products() -> None:
    def unrolled(a: jax.Array, b: jax.Array) -> jax.Array:
        return sum(a[:, :, k, None] * b[:, None, k, :] for k in range(a.shape[-1]))

    matmul = js.native(ARRAYS, *ARRAY_SIGNATURES).matmul
    for count, n in (50_000, 3), (5_000, 8):
        a, b = normal(count, n, n), normal(count, n, n)
        case = f"{count:,} products of {n}x{n}"
        against(case, matmul, {"unrolled JAX": unrolled}, a, b, at_most=1)
        against(f"{case}, against matmul", matmul, {"jnp.matmul": jnp.matmul}, a, b, at_most=None)


def reordered_sums() -> None:
    lib = js.native(ARRAYS, *ARRAY_SIGNATURES, math="fast")
    peer = {"JAX": lambda x: x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)}
    against(
        'rms_norm on 4,096 x 1,024, math="fast"', lib.rms_norm, peer, normal(4096, 1024), at_most=1
    )
    peers = {
        "einsum": lambda a, x: jnp.einsum("bij,bj->bi", a, x),
        "JAX": lambda a, x: (a * x[:, None]).sum(-1),
    }
    a, x = normal(1024, 64, 64), normal(1024, 64)
    against('1,024 matvecs of 64x64, math="fast"', lib.matvec, peers, a, x, at_most=1)


def shared_arguments() -> None:
    lib = js.native(ARRAYS, *ARRAY_SIGNATURES)
    a, x = normal(64, 64), normal(4096, 64)
    case = "`...` with a shared 64x64, 4,096 items"
    against(case, lib.matvecs, {"without `...`": lib.matvec}, a, x, at_most=1.5)
    whole = jax.jit(lib.matvecs)
    harness.peak_figure(case, lambda: whole(a, x), at_most=4)

    lib.matvec.defvjp(
        lambda a, x: (lib.matvec(a, x), (a, x)),
        lambda saved, g: (lib.outer(g, saved[1]), g @ saved[0]),
    )
    a, x, g = normal(256, 256), normal(1024, 256), normal(1024, 256)
    ours = jax.jit(jax.grad(lambda a, x, g: (lib.matvec(a, x) * g).sum()))
    peer = {"JAX's product": jax.grad(lambda a, x, g: (x @ a.T * g).sum())}
    case = "gradient of a shared 256x256, 1,024 items"
    against(case, ours, peer, a, x, g, at_most=5)
    harness.peak_figure(case, lambda: ours(a, x, g), at_most=16)


def halves() -> None:
    axpy = js.native(SCALARS, "axpy(a: T, x: T, y: T) -> T", types={"T": ["f16", "bf16"]}).axpy
    for dtype in jnp.float16, jnp.bfloat16:
        a, x, y = (normal(*shape, dtype=dtype) for shape in ((), (4 * MILLION,), (4 * MILLION,)))
        peer = {"JAX": lambda a, x, y: a * x + y}
        case = f"axpy, 4M {dtype.__name__}"
        against(case, axpy, peer, a / a, x, y, at_most=1.2 if dtype is jnp.float16 else None)


def uneven_items() -> None:
    lib = js.native(UNEVEN, "walk(steps: i32) -> f32", "by_hand(steps: i32[n]) -> f32[n]")
    steps = jnp.where(jnp.arange(4096) < 100, 30_000, 30)
    peer = {"fine ranges by hand": lib.by_hand}
    against("the first 100 of 4,096 items are heavy", lib.walk, peer, steps, at_most=1.15)


def large_result() -> None:
    blend = jax.jit(js.native(SCALARS, "blend(x: T, w: T) -> T").blend)
    x = normal(16 * MILLION)
    numbers = np.array(x)
    peer = {"NumPy": lambda: np.multiply(numbers, 2)}
    harness.compare("a result of 64 MiB", lambda: blend(x, 2.0), peer, at_most=1.1)


if __name__ == "__main__":
    functions()
    broadcasts()
    small_products()
    reordered_sums()
    shared_arguments()
    halves()
    uneven_items()
    large_result()
