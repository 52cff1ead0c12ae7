"""Calls under `compute_on`: on other streams of the GPU, and on the host."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import simulator
from jax.experimental import compute_on
from support import run_python

import jaxsplice as js

pytestmark = pytest.mark.skipif(not simulator.ACTIVE, reason="needs the simulated GPU")

# Each leaves its argument in memory that it must have to itself, and dawdles before reading it.
SOURCE = """
static void pass(float* memory, const float* x, float* y, cudaStream_t stream) {
  cudaMemcpyAsync(memory, x, 4, cudaMemcpyDefault, stream);
  for (int i = 0; i < 20; ++i) cudaMemsetAsync(y, 0, 4, stream);
  cudaMemcpyAsync(y, memory, 4, cudaMemcpyDefault, stream);
}
struct Workspace {
  Workspace() { cudaMalloc(&memory, 4); }
  float* memory;
};
void by_scratch(js::Context& ctx, js::In<float, 0> x, js::Out<float, 0> y) {
  pass(ctx.scratch<float>(1), x.data(), y.data(), ctx.stream());
}
void by_state(js::Context& ctx, js::In<float, 0> x, js::Out<float, 0> y) {
  pass(ctx.per_device<Workspace>().memory, x.data(), y.data(), ctx.stream());
}
"""


@functools.cache
def op(name):
    signatures = "by_scratch(x: f32) -> f32", "by_state(x: f32) -> f32"
    return getattr(js.native(None, *signatures, cuda=SOURCE, parallel=name != "by_state"), name)


def on(where, function):
    module = importlib.import_module("jax._src.compute_on")
    wrap = getattr(module, "compute_on2", compute_on.compute_on)
    return wrap(function, compute_type=where, out_memory_spaces=jax.memory.Space.Device)


@pytest.mark.parametrize("name", ["by_scratch", "by_state"])
def test_launchers_on_different_streams_share_no_memory(name):
    f = op(name)
    run = jax.jit(lambda a, b, c: (on("gpu_stream:1", f)(a), on("gpu_stream:2", f)(b), f(c)))
    with simulator.delayed(500), simulator.counting() as made:
        for values in np.arange(12, dtype=np.float32).reshape(4, 3):
            np.testing.assert_array_equal(run(*values), values)
    assert simulator.waits(made) == 0
    assert made["cuMemAllocAsync"] == made["cuMemFreeAsync"]


def test_on_one_stream_scratch_comes_from_xlas_pool():
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    x = jax.device_put(jnp.arange(4.0), jax.NamedSharding(mesh, jax.P("x")))
    with simulator.counting() as made:
        np.testing.assert_array_equal(jax.jit(op("by_scratch"))(x), x)
    assert made["cuMemAllocAsync"] == 0


def test_an_exported_program_is_ready_for_any_stream():
    export = jax.export.export(jax.jit(op("by_scratch")), disabled_checks=js.export_checks())
    call = export(np.float32(2)).call
    elsewhere = on("gpu_stream:1", op("by_scratch"))
    for function, allocations in [(call, 0), (lambda x: elsewhere(call(x)), 2)]:
        with simulator.counting() as made:
            assert jax.jit(function)(np.float32(2)) == 2
        assert made["cuMemAllocAsync"] == made["cuMemFreeAsync"] == allocations


def test_a_call_that_xla_would_offload_is_an_error_and_no_abort():
    printed = run_python("""
        from cuda.runtime.test_streams import on

        negate = js.host("negate(x: f32[n]) -> f32[n]")(np.negative)
        x = jnp.ones(2)
        keep = js.native("void keep(float x, float& y) { y = x; }", "keep(x: f32) -> f32").keep
        for f in [
            jax.export.export(jax.jit(keep), disabled_checks=js.export_checks())(x).call,
            negate,
            jax.jit(lambda x: negate(x) + 1),
            lambda x: jax.lax.map(negate, x[None]),
            lambda x: js.tap(print, x) or x,
        ]:
            try:
                jax.jit(on("device_host", f))(x)
            except js.Error as error:
                print(str(error).split(",")[0])
        jax.jit(lambda x: negate(on("device_host", jnp.negative)(x))).lower(x).compile()
        print(jax.jit(on("device_host", negate))(jax.device_put(x, jax.devices("cpu")[0])))
    """)
    refusal = ' cannot be called under compute_on("device_host")'
    refused = [name + refusal for name in ("keep", *["negate"] * 3, "tap(print)")]
    assert printed.splitlines() == [*refused, "[-1. -1.]"]
