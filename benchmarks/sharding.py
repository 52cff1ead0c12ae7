"""A heavy kernel on 2 CPU devices, against the same code behind jax.ffi.ffi_call.

The kernel takes its whole batch in one call, so each device runs it on one thread.
"""

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import harness
import jax
import numpy as np

import jaxsplice as js

jax.config.update("jax_num_cpu_devices", 2)

ROWS, COLUMNS = 2048, 256

KERNEL = """
#include <cmath>
#include <cstdint>
static void relax_all(const float* x, float* y, int64_t size) {
  for (int64_t i = 0; i < size; ++i) {
    float value = x[i];
    for (int step = 0; step < 16; ++step) value = std::cos(value);
    y[i] = value;
  }
}
"""
OURS = """
void relax(js::In<float, 2> x, js::Out<float, 2> y) { relax_all(x.data(), y.data(), x.size()); }
"""
BY_HAND = """
#include "xla/ffi/api/ffi.h"
namespace ffi = xla::ffi;
static ffi::Error relax(ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y) {
  relax_all(x.typed_data(), y->typed_data(), x.element_count());
  return ffi::Error::Success();
}
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    Relax, relax, ffi::Ffi::Bind().Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>());
"""


def by_hand():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "relax.cc"), Path(folder, "relax.so")
        source.write_text(KERNEL + BY_HAND)
        flags = ["-std=c++17", "-O3", "-march=native", "-fno-math-errno", "-w", "-shared", "-fPIC"]
        compiler = os.environ.get("CXX", "c++")
        subprocess.run(
            [compiler, *flags, "-I", jax.ffi.include_dir(), source, "-o", library], check=True
        )
        handler = ctypes.CDLL(str(library)).Relax
    jax.ffi.register_ffi_target("relax_by_hand", jax.ffi.pycapsule(handler))
    return lambda x: jax.ffi.ffi_call("relax_by_hand", jax.ShapeDtypeStruct(x.shape, x.dtype))(x)


def bytes_per_device(compiled):
    used = compiled.memory_analysis()
    return used.argument_size_in_bytes + used.output_size_in_bytes + used.temp_size_in_bytes


def main():
    # Both sides call the C library's cos.
    relax = js.native(KERNEL + OURS, "relax(x: f32[..., n]) -> f32[..., n]", math="strict").relax
    peer = by_hand()
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    rows = jax.NamedSharding(mesh, jax.P("x"))
    x = jax.device_put(np.random.default_rng(0).random((ROWS, COLUMNS), np.float32), rows)
    split = jax.shard_map(peer, mesh=mesh, in_specs=rows.spec, out_specs=rows.spec, check_vma=False)
    ours, plain, manual = (
        jax.jit(function, out_shardings=rows).lower(x).compile()
        for function in (relax, peer, split)
    )
    np.testing.assert_allclose(ours(x), plain(x), rtol=1e-6)

    times = harness.measure(
        {"ours": lambda: ours(x), "plain": lambda: plain(x), "manual": lambda: manual(x)}
    )
    case = "sharded kernel, 2 devices"
    harness.report(case, times["ours"], "ffi_call", times["plain"], faster=1.7)
    harness.report(case, times["ours"], "ffi_call in shard_map", times["manual"])
    shards = 2 * x.nbytes / mesh.size  # One of the argument, and one of the result.
    harness.figure("memory per device", bytes_per_device(ours) / shards, "x its shards", at_most=1)
    harness.figure("memory per device, ffi_call", bytes_per_device(plain) / shards, "x its shards")


if __name__ == "__main__":
    main()
