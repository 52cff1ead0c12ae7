"""What it costs to get native code: a cold build, a warm load, js.load, and a js.extern call."""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import jax
import jax.numpy as jnp

import jaxsplice as js

KERNEL = """
void scale(js::In<float, 1> x, js::Out<float, 1> y) {
  for (int64_t i = 0; i < x.size(); ++i) y(i) = 0.5f * x(i) + 1;
}
"""
SIGNATURE = "scale(x: f32[n]) -> f32[n]"
HANDLER = """
#include "xla/ffi/api/ffi.h"
namespace ffi = xla::ffi;
ffi::Error scale(ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y) {
  const float* __restrict in = x.typed_data();
  float* __restrict out = y->typed_data();
  const size_t count = x.element_count();
  for (size_t i = 0; i < count; ++i) out[i] = 0.5f * in[i] + 1;
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Scale, scale, ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>());
"""
PLAIN = """
extern "C" void scale(const float* x, float* y, long n) {
  for (long i = 0; i < n; ++i) y[i] = 0.5f * x[i] + 1;
}
"""
STEPS = 10_000


def compile_by_hand(source, output, *flags):
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O3", "-march=native", "-w", *flags]
    command += ["-shared", "-fPIC", "-x", "c++", "-", "-o", output]
    subprocess.run(command, input=source, text=True, check=True)


def handler_by_hand(folder):
    """HANDLER as a JAX function."""
    compile_by_hand(HANDLER, folder / "handler.so", f"-I{jax.ffi.include_dir()}")
    handler = ctypes.CDLL(folder / "handler.so").Scale
    jax.ffi.register_ffi_target("by_hand", jax.ffi.pycapsule(handler))
    return jax.ffi.ffi_call("by_hand", jax.ShapeDtypeStruct((16,), jnp.float32))


def cold_build(folder):
    ours, theirs = [], []
    include = f"-I{jax.ffi.include_dir()}"
    for turn in range(3):
        os.environ["JAXSPLICE_CACHE_DIR"] = str(folder / f"cache{turn}")
        ours.append(harness.sample(lambda: js.native(KERNEL, SIGNATURE)))
        theirs.append(
            harness.sample(lambda: compile_by_hand(HANDLER, folder / "handler.so", include))
        )
    ours, theirs = harness.median(ours), harness.median(theirs)
    harness.report("cold build of a small kernel", ours, "jax.ffi handler", theirs, at_most=0.4)


def first_call_ms(call):
    """The time of a new process's first call, which also pays for whatever is imported lazily."""
    program = (
        "import time, jaxsplice as js\n"
        f"start = time.perf_counter(); {call}; print(time.perf_counter() - start)"
    )
    runs = [float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(3)]
    return 1e3 * statistics.median(runs)


def loads(folder):
    js.save(js.native(KERNEL, SIGNATURE), folder / "scale.jsl")
    warm = first_call_ms(f"js.native({KERNEL!r}, {SIGNATURE!r})")
    harness.figure("warm load, in a new process", warm, "ms", at_most=20)
    saved = first_call_ms(f"js.load({str(folder / 'scale.jsl')!r})")
    harness.figure("js.load, in a new process", saved, "ms", at_most=10)


def extern_call(folder):
    compile_by_hand(PLAIN, folder / "plain.so")
    extern = js.extern(SIGNATURE, ctypes.CDLL(folder / "plain.so").scale)
    x = jnp.ones(16, jnp.float32)

    def scanned(op):
        run = jax.jit(lambda x: jax.lax.scan(lambda x, _: (op(x), None), x, length=STEPS)[0])
        return lambda: run(x)

    native = {"js.native": scanned(js.native(KERNEL, SIGNATURE).scale)}
    case = "js.extern on 16 floats inside scan"
    harness.compare(case, scanned(extern), native, at_most=1.3, per=STEPS, rounds=21)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        for benchmark in (cold_build, loads, extern_call):
            benchmark(Path(temporary))
