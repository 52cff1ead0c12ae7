"""On a GPU: the cost of a call, the bandwidth of a generated kernel, and the forces."""

import ctypes
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import harness
import jax
import jax.numpy as jnp
import numpy as np

import jaxsplice as js
from jaxsplice._build.cuda import toolchain as cuda_toolchain

STEPS = 1000
ROWS = (128, 512, 1024, 2688)  # the baseline is timed with each block size, and the fastest counts

KERNEL = """
__global__ void add_one_kernel(const float* x, float* y, int64_t count) {
  const int64_t i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i] + 1;
}
"""
LAUNCHERS = """
void launched(js::Context& ctx, js::In<float, 1> x, js::Out<float, 1> y) {
  add_one_kernel<<<(x.size() + 63) / 64, 64, 0, ctx.stream()>>>(x.data(), y.data(), x.size());
}
void copy(js::Context& ctx, js::In<float, 1> x, js::Out<float, 1> y) {
  cudaMemcpyAsync(y.data(), x.data(), 4 * x.size(), cudaMemcpyDeviceToDevice, ctx.stream());
}
"""
BY_HAND = """
#include "xla/ffi/api/ffi.h"
namespace ffi = xla::ffi;

ffi::Error add_one(cudaStream_t stream, ffi::Buffer<ffi::F32> x, ffi::ResultBuffer<ffi::F32> y) {
  const int64_t count = x.element_count();
  add_one_kernel<<<(count + 63) / 64, 64, 0, stream>>>(x.typed_data(), y->typed_data(), count);
  const cudaError_t error = cudaGetLastError();
  return error ? ffi::Error::Internal(cudaGetErrorString(error)) : ffi::Error::Success();
}

#define BINDING ffi::Ffi::Bind().Ctx<ffi::PlatformStream<cudaStream_t>>() \\
    .Arg<ffi::Buffer<ffi::F32>>().Ret<ffi::Buffer<ffi::F32>>()
XLA_FFI_DEFINE_HANDLER_SYMBOL(plain, add_one, BINDING);
XLA_FFI_DEFINE_HANDLER_SYMBOL(capturable, add_one, BINDING, {ffi::Traits::kCmdBufferCompatible});
"""


def ours():
    return js.native(
        "JS_KERNEL void generated(float x, float& y) { y = x + 1; }",
        "generated(x: f32) -> f32",
        "launched(x: f32[n]) -> f32[n]",
        "copy(x: f32[n]) -> f32[n]",
        cuda=KERNEL + LAUNCHERS,
    )


def hand_written():
    """Two jax.ffi handlers for the same kernel; XLA may replay the second."""
    nvcc = cuda_toolchain.find_nvcc("the jax.ffi handler")
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "by_hand.cu"), Path(folder, "by_hand.so")
        source.write_text(KERNEL + BY_HAND)
        flags = [
            "-std=c++17",
            "-O3",
            "-w",
            "-shared",
            "-Xcompiler=-fPIC",
            "-I",
            jax.ffi.include_dir(),
        ]
        flags += [
            *cuda_toolchain.architecture_flags([], saving=False),
            f"-L{nvcc.runtime().parent}",
        ]
        subprocess.run([*nvcc.command, *flags, source, "-o", output], check=True)
        library = ctypes.CDLL(output)

    def bind(name):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(library[name]), platform="CUDA")
        return lambda x: jax.ffi.ffi_call(name, jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    return bind("plain"), bind("capturable")


def calls(lib):
    def chain(op):
        def run(x):
            return jax.lax.fori_loop(0, STEPS, lambda _, x: op(x), x, unroll=20)

        work = partial(jax.jit(run), jnp.zeros(64))
        np.testing.assert_array_equal(work(), STEPS)
        return work

    plain, capturable = hand_written()
    for case, op, peer in [
        ("launcher", lib.launched, plain),
        ("JS_KERNEL", lib.generated, capturable),
    ]:
        peers = {"jax.ffi": chain(peer)}
        harness.compare(f"GPU call, {case}", chain(op), peers, at_most=1.1, per=STEPS)


def bandwidth(lib):
    x = jnp.ones(2**28)
    assert (lib.generated(x) == 2).all()
    peers = {"cudaMemcpyAsync": partial(jax.jit(lib.copy), x)}
    harness.compare("GPU elementwise, 1 GiB", partial(jax.jit(lib.generated), x), peers, faster=0.9)


def molecular_forces():
    import forces

    for wide, tolerance in ((False, 1e-3), (True, 1e-9)):
        with jax.enable_x64(wide):
            inputs = forces.system(forces.water.lattice(895))
            native = forces.energy_and_gradient(forces.potential.energy, *inputs)
            peers = {
                f"JAX in blocks of {rows}": forces.energy_and_gradient(
                    partial(forces.blocked_energy, rows=rows), *inputs
                )
                for rows in ROWS
            }
            gradient = native()[1]
            for peer in peers.values():
                np.testing.assert_allclose(
                    gradient, peer()[1], atol=tolerance * abs(gradient).max()
                )
            harness.compare(f"GPU energy and forces, {gradient.dtype}", native, peers, faster=10)


def main():
    if jax.default_backend() != "gpu":
        print("The GPU benchmarks were not run: JAX has no GPU here. See 'make bench-gpu'")
        return
    lib = ours()
    calls(lib)
    bandwidth(lib)
    molecular_forces()


if __name__ == "__main__":
    main()
