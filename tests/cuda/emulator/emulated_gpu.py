"""A pytest plugin that makes JAX's CPU devices act as GPUs.

Programs get the CUDA lowering, and their calls go through `backend.cc` to the runtime's real CUDA
handlers. Those reach the test double in `driver.cc`, and kernels run on `blocks.cc`. To run any
tests so:

    PYTHONPATH=tests/cuda/emulator pytest -p emulated_gpu tests/state
"""

import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import pytest
from support import lower_for

from jaxsplice import _runtime
from jaxsplice._build.cuda import toolchain as cuda_toolchain
from jaxsplice._kernels import handlers
from jaxsplice._resources import cuda

HERE = Path(__file__).parent
SOURCES = [HERE / name for name in ("backend.cc", "blocks.cc", "driver.cc")]

driver = None


def build_toolkit():
    """A folder to give as CUDA_HOME, whose runtime is the test double."""
    files = sorted(path for path in HERE.iterdir() if path.is_file())
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, files)) + sys.executable.encode())
    home = HERE.parents[2] / "build" / "emulator" / digest.hexdigest()[:16]
    if home.exists():
        return home
    real = cuda_toolchain.find_nvcc("the emulator").runtime().parents[1] / "include"
    home.parent.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(dir=home.parent))
    (work / "bin").mkdir()
    (work / "lib").mkdir()
    command = shlex.join([sys.executable, "-S", str(HERE / "nvcc.py"), str(home)])
    (work / "bin" / "nvcc").write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    (work / "bin" / "nvcc").chmod(0o755)
    (work / "lib" / "libcudart_static.a").write_text(f'INPUT("{home}/lib/libcuda.so.1")\n')
    options = ["-std=c++17", "-shared", "-fPIC", "-pthread", "-Wl,-soname,libcuda.so.1"]
    options += ["-idirafter", real, "-isystem", jax.ffi.include_dir()]
    whole = "".join(f'#include "{source}"\n' for source in SOURCES)
    output = ["-x", "c++", "-", "-o", work / "lib" / "libcuda.so.1"]
    subprocess.run(["g++", *options, *output], input=whole, text=True, check=True)
    work.rename(home)
    return home


def take_log():
    """What the GPUs have been asked to do since the last time."""
    return driver.emulator_take_log().decode().splitlines()


def note(line):
    driver.emulator_log(line.encode())


def register(which, name, handler):
    pointer = ctypes.pythonapi["PyCapsule_GetPointer"]
    pointer.restype, pointer.argtypes = ctypes.c_void_p, (ctypes.py_object, ctypes.c_char_p)
    wrapped = driver.emulator_wrap(which, ctypes.c_void_p(pointer(handler, None)))
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.CFUNCTYPE(None)(wrapped)))


def pytest_sessionstart():
    global driver
    home = build_toolkit()
    os.environ["CUDA_HOME"] = str(home)
    # Once loaded, it is what the runtime gets when it opens libcuda.so.1.
    driver = ctypes.CDLL(home / "lib" / "libcuda.so.1")
    driver.emulator_take_log.restype = ctypes.c_char_p
    driver.emulator_wrap.restype = ctypes.c_void_p

    handlers.FENCE += "_emulated"
    register(0, handlers.CUDA, _runtime.execute_cuda)
    register(1, handlers.CUDA_CAPTURABLE, _runtime.execute_cuda_capturable)
    register(2, handlers.FENCE, _runtime.fence_cuda)
    lower_for(pytest.MonkeyPatch(), "cuda")
    cuda.is_gpu = lambda device: True
