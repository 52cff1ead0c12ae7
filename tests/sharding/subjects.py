"""One function, sin(a @ x), made into an op in each way that we offer."""

import functools

import jax.numpy as jnp
import numpy as np

import jaxsplice as js

SOURCE = """
#include <cmath>
void wave(js::In<float, 2> a, js::In<float, 1> x, js::Out<float, 1> y) {
  for (int64_t i = 0; i < a.shape(0); ++i) {
    float sum = 0;
    for (int64_t j = 0; j < a.shape(1); ++j) sum += a(i, j) * x(j);
    y(i) = std::sin(sum);
  }
}
void column(js::In<float, 2> a, js::In<float, 1> x, js::Out<float, 1> y) { wave(a, x, y); }
void whole(js::In<float, 3> a, js::In<float, 2> x, js::Out<float, 2> y) {
  for (int64_t b = 0; b < a.shape(0); ++b) {
    for (int64_t i = 0; i < a.shape(1); ++i) {
      float sum = 0;
      for (int64_t j = 0; j < a.shape(2); ++j) sum += a(b, i, j) * x(b, j);
      y(b, i) = std::sin(sum);
    }
  }
}
void axpy(float a, js::In<float, 1> x, js::Out<float, 1> y) {
  for (int64_t i = 0; i < x.size(); ++i) y(i) += a * x(i);
}
void halves(js::In<float, 1> x, js::Out<float, 1> y, int32_t& n) {
  for (int64_t i = 0; i < y.size(); ++i) y(i) = x(2 * i);
  n = x.size();
}
"""
ITEM = "(a: f32[m, n], x: f32[n]) -> f32[m]"
WHOLE = "(a: f32[..., m, n], x: f32[..., n]) -> f32[..., m]"
SIGNATURES = (
    f"wave{ITEM}",
    "column(a: f32[m, n].F, x: f32[n]) -> f32[m]",
    f"whole{WHOLE}",
    "axpy(a: f32, x: f32[n], y: f32[n]) -> y",
    "halves(x: f32[n]) -> (f32[n // 2], i32)",
)


def library():
    return js.native(SOURCE, *SIGNATURES)


def product(a, x):
    return (a * x[..., None, :]).sum(-1)


def twin(a, x):
    return jnp.sin(product(a, x))


def _numpy(a, x):
    return np.sin(product(a, x))


def _tangent(np, a, x, da, dx):
    return np.cos(product(a, x)) * (product(da, x) + product(a, dx))


def _with_jvp(op):
    op.defjvp(lambda xs, dxs: (op(*xs), _tangent(jnp, *xs, *dxs)))
    return op


def _with_fused_rules(op):
    @js.host("(a: f32[m, n], x: f32[n], da: f32[m, n], dx: f32[n]) -> (f32[m], f32[m])")
    def fused(a, x, da, dx):
        return _numpy(a, x), _tangent(np, a, x, da, dx)

    @js.host("(a: f32[m, n], x: f32[n], g: f32[m]) -> (f32[m, n], f32[n])")
    def backward(a, x, g):
        g = g * np.cos(a @ x)
        return np.outer(g, x), g @ a

    op.defjvp(lambda xs, dxs: fused(*xs, *dxs))
    op.defvjp(lambda *xs: (op(*xs), xs), lambda xs, g: backward(*xs, g))
    op.defreference(twin)
    return op


def _with_directions(op):
    op.defjvp(lambda xs, dxs: (op(*xs), _tangent(jnp, *xs, *dxs)), batched=True)
    return op


def _with_reference(op):
    op.defreference(twin)
    return op


def _with_vmap_rule(op):
    op.def_vmap(lambda size, batched, a, x: (op(a, x), True))
    return _with_jvp(op)


def _bilinear():
    op = js.host(WHOLE)(product)
    op.deftranspose(lambda g, a, x: g[:, None] * x, wrt="a")
    op.deftranspose(lambda g, a, x: op(a.T, g), wrt="x")
    return lambda a, x: jnp.sin(op(a, x))


_MAKERS = {
    "native, jvp": lambda: _with_jvp(library().wave),
    "column-major, fused": lambda: _with_fused_rules(library().column),
    "native batch, reference": lambda: _with_reference(library().whole),
    "host, directions": lambda: _with_directions(js.host(ITEM)(_numpy)),
    "host batch, def_vmap": lambda: _with_vmap_rule(js.host(WHOLE)(_numpy)),
    "shared argument": lambda: _with_jvp(
        js.host("(a: f32[m, n], x: f32[..., n]) -> f32[..., m]")(_numpy)
    ),
    "transposes": _bilinear,
}
NAMES = tuple(_MAKERS)
# The others call Python, which may raise, so the devices share their status.
INFALLIBLE = ("native, jvp", "native batch, reference")


@functools.cache
def subject(name):
    return _MAKERS[name]()
