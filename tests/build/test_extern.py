"""js.extern, with each kind of function pointer made by its real tool."""

import ctypes
import dataclasses
import gc
import importlib.util
import subprocess
import sys
import sysconfig

import cffi
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsplice as js
from jaxsplice._extern import convention, prototype
from jaxsplice._os import system
from jaxsplice._signature import parse

CODE = """
#include <complex.h>
#include <stdint.h>
#include <string.h>
double twice(double x) { return 2 * x; }
void matvec(const double* a, const double* x, double* y, int64_t m, int64_t n) {
  for (int i = 0; i < m; ++i) {
    y[i] = 0;
    for (int j = 0; j < n; ++j) y[i] += a[i * n + j] * x[j];
  }
}
void square(const double* a, const double* x, double* y, int64_t n) { matvec(a, x, y, n, n); }
void everything(double* x, int64_t k, const char* s, double* sum, int32_t* rows, int64_t batch,
                int64_t n) {
  for (int b = 0; b < batch; ++b) {
    sum[b] = 0, rows[b] = batch;
    for (int i = 0; i < n; ++i) sum[b] += x[b * n + i], x[b * n + i] = k + strlen(s);
  }
}
float complex turn(float complex z) { return z * I; }
int PyGILState_Check(void);
double holds_gil(double x) { return PyGILState_Check(); }
"""
MATVEC = "matvec(a: f64[m, n], x: f64[n]) -> f64[m]"
MATVEC_C = "void matvec(const double*, const double*, double*, int64_t, int64_t);"
TWICE = "(x: f64) -> f64"

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture(scope="module")
def path(tmp_path_factory, make_library):
    return str(make_library(tmp_path_factory.mktemp("extern") / "libplain.so", CODE))


def import_extension(name, code, make_library):
    include = f"-I{sysconfig.get_path('include')}"
    built = make_library(code.with_suffix(".so"), code.read_text(), include, "-O0")
    spec = importlib.util.spec_from_file_location(name, built)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def assert_matvec(function, knows_prototype=True):
    op = js.extern(MATVEC, function, parallel=True)
    rng = np.random.default_rng(0)
    a, x = rng.normal(size=(3, 4)), rng.normal(size=(5, 4))
    np.testing.assert_allclose(jax.jit(jax.vmap(op, (None, 0)))(a, x), x @ a.T)
    if knows_prototype:
        with pytest.raises(js.SignatureError, match=r"'x' is .*, not const float\*"):
            js.extern("matvec(a: f64[m, n], x: f32[n]) -> f64[m]", function)
        with pytest.raises(js.SignatureError, match="takes 5 parameters, not 4"):
            js.extern("matvec(a: f64[n, n], x: f64[n]) -> f64[n]", function)


def test_ctypes_and_an_address(path):
    function = ctypes.CDLL(path).matvec
    assert_matvec(function, knows_prototype=False)
    assert_matvec(ctypes.cast(function, ctypes.c_void_p).value, knows_prototype=False)
    pointer = ctypes.POINTER(ctypes.c_double)
    array = np.ctypeslib.ndpointer(np.float64)
    function.argtypes = [ctypes.c_void_p, array, pointer, ctypes.c_int64, ctypes.c_size_t]
    assert_matvec(function)
    function.argtypes = [pointer] * 3 + [ctypes.c_int] * 2
    with pytest.raises(js.SignatureError, match="'m' is c_int, not int64_t"):
        js.extern(MATVEC, function)


def test_ctypes_with_argtypes_needs_its_restype(path):
    function = ctypes.CDLL(path).twice
    function.argtypes = [ctypes.c_double]
    with pytest.raises(js.SignatureError, match="default restype"):
        js.extern(TWICE, function)
    function.restype = ctypes.c_double
    assert js.extern(TWICE, function)(2.0) == 4


def test_cffi(path, tmp_path, make_library):
    ffi = cffi.FFI()
    ffi.cdef(MATVEC_C)
    assert_matvec(ffi.dlopen(path).matvec)
    ffi = cffi.FFI()
    ffi.cdef(MATVEC_C)
    ffi.set_source("by_cffi", CODE)
    ffi.emit_c_code(str(tmp_path / "by_cffi.c"))
    assert_matvec(import_extension("by_cffi", tmp_path / "by_cffi.c", make_library).lib.matvec)


def test_numba():
    numba = pytest.importorskip("numba")

    @numba.cfunc("void(CPointer(f8), CPointer(f8), CPointer(f8), i8, i8)")
    def matvec(a, x, y, m, n):
        for i in range(m):
            y[i] = 0
            for j in range(n):
                y[i] += a[i * n + j] * x[j]

    assert_matvec(matvec)


def test_cython(tmp_path, make_library):
    (tmp_path / "by_cython.pyx").write_text(
        "from libc.stdint cimport int64_t\n"
        "cdef api void matvec(const double* a, const double* x, double* y, int64_t m, int64_t n)"
        " noexcept nogil:\n"
        "    cdef int64_t i, j\n"
        "    for i in range(m):\n"
        "        y[i] = 0\n"
        "        for j in range(n): y[i] += a[i * n + j] * x[j]\n"
    )
    subprocess.run([sys.executable, "-m", "cython", "-3", tmp_path / "by_cython.pyx"], check=True)
    module = import_extension("by_cython", tmp_path / "by_cython.c", make_library)
    assert_matvec(module.__pyx_capi__["matvec"])


def test_scipys_cython_functions():
    from scipy import special
    from scipy.special import cython_special

    j0 = js.extern(TWICE, cython_special.__pyx_capi__["j0"])
    np.testing.assert_allclose(j0(np.arange(5.0)), special.j0(np.arange(5.0)))


def test_a_lone_scalar_is_returned_and_rules_attach(path):
    library = ctypes.CDLL(path)
    twice, holds_gil = js.extern(TWICE, library.twice), js.extern(TWICE, library.holds_gil)
    twice.defjvp(lambda primals, tangents: (twice(*primals), 2 * tangents[0]))
    assert jax.value_and_grad(twice)(4.0) == (8, 2)
    assert holds_gil(4.0) == 0
    assert js.extern("(z: c64) -> c64", library.turn)(1 + 2j) == -2 + 1j


def test_statics_updates_and_the_whole_batch(path):
    signature = "(x: f64[..., n], *, k: int, s: str) -> (x, f64[...], i32[...])"
    op = js.extern(signature, ctypes.CDLL(path).everything)
    x, total, rows = op(jnp.arange(6.0).reshape(2, 3), k=10, s="abc")
    assert (x.tolist(), total.tolist(), rows.tolist()) == ([[13] * 3] * 2, [3, 12], [2, 2])


def test_a_column_major_array(path):
    op = js.extern("(a: f64[n, n].F, x: f64[n]) -> f64[n]", ctypes.CDLL(path).square)
    a, x = np.arange(8.0).reshape(2, 2, 2), np.array([1.0, 10.0])
    np.testing.assert_array_equal(op(a, x), x @ a)


@pytest.mark.parametrize(
    ("machine", "same", "other"),
    [("x86_64", "i8", "u8"), ("arm64", "i8", "u8"), ("aarch64", "u8", "i8")],
)
def test_a_plain_char_has_the_platforms_sign(path, monkeypatch, machine, same, other):
    cpu = dataclasses.replace(system.this_cpu(), machine=machine)
    monkeypatch.setattr(system, "this_cpu", lambda: cpu)
    address = ctypes.cast(ctypes.CDLL(path).twice, ctypes.c_void_p).value
    char, text = ctypes.c_char, ctypes.c_char_p
    for function in [
        ctypes.CFUNCTYPE(char, char, text, text)(address),
        cffi.FFI().cast("char(*)(char, const char*, const char*)", address),
    ]:
        found = prototype.inspect(function)
        signature = "f(x: {}, bytes: u8[4], *, s: str) -> {}".format
        convention.check(parse(signature(same, same)), found)
        for wrong in [signature(other, same), signature(same, other)]:
            with pytest.raises(js.SignatureError, match=r"char, not u?int8_t"):
                convention.check(parse(wrong), found)


def test_the_function_is_kept_alive():
    callback = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)
    ops = [js.extern(TWICE, callback(lambda x, k=k: x + k)) for k in range(3)]
    gc.collect()
    assert [op(1.0) for op in ops] == [1, 2, 3]


@pytest.mark.parametrize(
    ("signature", "function", "problem"),
    [
        (TWICE, abs, "js.host"),
        (TWICE, 0, "no function at"),
        (TWICE, id(None), "no function at"),
        (TWICE, ctypes.pythonapi.PyFloat_AsDouble, "without the GIL"),
        (TWICE, ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_double)(int), "returns c_int, not double"),
        ("(x: T) -> T", ctypes.CDLL("libm.so.6").cos, "no type variable"),
        ("(x: f16) -> f32", ctypes.CDLL("libm.so.6").cos, "by value"),
    ],
    ids=range(7),
)
def test_refusals(signature, function, problem):
    with pytest.raises(js.SignatureError, match=problem):
        js.extern(signature, function)
