"""Which compiler gets which function. None of this needs nvcc."""

import dataclasses

import jax.numpy as jnp
import pytest
from cuda_support import calls, lowered

import jaxsplice as js
from jaxsplice._build.cuda import split as cuda_split
from jaxsplice._build.cuda import toolchain as cuda_toolchain
from jaxsplice._build.declarations import declare
from jaxsplice._build.request import Request
from jaxsplice._build.source import Source

F, G = "f(x: f32) -> f32", "g(x: f32) -> f32"


def request(source, *signatures, cuda=None, **options):
    cuda = cuda and Source(cuda)
    return Request(declare(signatures, None), Source(source), cuda=cuda, **options)


@pytest.mark.parametrize(
    ("source", "marked"),
    [
        ("JS_KERNEL void f(float x, float& y);", True),
        ("template <class T>\nJS_KERNEL inline void\nf (T x, T& y) {}", True),
        ("JS_KERNEL __attribute__((always_inline)) void f(float, float&);", True),
        ("#define A \\\n JS_KERNEL\n#define B A inline\nB void f(float, float&);", True),
        ("// JS_KERNEL\nvoid f(float x, float& y);", False),
        ("/* JS_KERNEL */ void f(float x, float& y);", False),
        ("#define A JS_KERNEL\nvoid f(float x, float& y);", False),
        ("JS_KERNEL float h(float x) { return f(x); }\nvoid f(float x, float& y);", False),
        ("JS_KERNEL void ff(float, float&); void f(float, float&);", False),
    ],
)
def test_the_mark_is_read_from_the_text(source, marked):
    assert (cuda_split.generated(request(source, F)) is not None) == marked


def test_the_mark_is_found_in_a_header(tmp_path):
    (tmp_path / "outer.h").write_text('#include "inner.h"')
    (tmp_path / "inner.h").write_text('#include "outer.h"\nJS_KERNEL void f(float, float&);')
    assert cuda_split.generated(request("#include <outer.h>", F, include_dirs=(tmp_path,)))


@pytest.mark.parametrize(
    "signature", ["f(x: f32[...]) -> f32[...]", "f(x: c64) -> f32", "f(x: f32, *, s: str) -> f32"]
)
def test_what_a_thread_cannot_run_stays_on_the_host(signature):
    assert cuda_split.generated(request("JS_KERNEL void f();", signature)) is None


def test_each_side_gets_what_it_defines():
    asked = request(
        "JS_KERNEL void f(); void g();",
        F,
        G,
        "class Table()",
        "Table.g()",
        cuda="__global__ void g(); void f(js::Context&); using Table = Theirs;",
        flags=("-O2", "--use_fast_math", "-arch", "sm_90", "-Xptxas=-v", "-DN=3"),
        libraries=("cudnn", "lapack"),
    )
    cpu, gpu = cuda_split.split(asked)
    assert (cpu.declared.names, gpu.request.declared.names) == (["f", "g"], ["f", "Table"])
    assert (cpu.flags, cpu.libraries) == (("-O2", "-DN=3"), ("lapack",))
    assert cuda_split.generated(asked) is None  # A launcher comes before a generated launch.


def test_a_division_that_cannot_be_meant_is_refused(tmp_path):
    with pytest.raises(js.BuildError, match="cuda= defines none of the declared names"):
        cuda_split.split(request("void f();", F, cuda="void launch_f();"))
    with pytest.raises(js.BuildError, match="Table is defined in both"):
        cuda_split.split(request("struct Table {};", "class Table()", cuda="struct Table {};"))
    with pytest.raises(js.BuildError, match=r"\.cu files in sources="):
        cuda_split.split(dataclasses.replace(request("", F), sources=(tmp_path / "a.cu",)))


def test_a_cpu_user_needs_no_nvcc(monkeypatch):
    monkeypatch.setattr(cuda_toolchain, "nvcc_path", lambda: None)
    source = "JS_KERNEL void f(float x, float& y) { y = -x; } void g(float x, float& y) { y = x; }"
    lib = js.native(source, F, G, "h(x: f32) -> f32", cuda="void h(js::Context&);")
    assert lib.f(lib.g(2.0)) == -2
    assert calls(lowered(lib.g, jnp.ones(2))) == ["jaxsplice_cuda:g"]
    for op in ("f", "h"):
        with pytest.raises(js.BuildError, match=f"{op}: .* needs nvcc.*CUDA_HOME.*pip install"):
            lowered(getattr(lib, op), jnp.ones(2))


def test_where_nvcc_is_sought(tmp_path, monkeypatch):
    places = [tmp_path / name / "bin" / "nvcc" for name in ("home", "path", "site/nvidia/cu13")]
    for place in places:
        place.parent.mkdir(parents=True)
        place.touch(0o755)
    monkeypatch.delenv("CUDA_PATH", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(places[1].parent))
    monkeypatch.syspath_prepend(tmp_path / "site")
    for place in places:
        assert cuda_toolchain.nvcc_path() == str(place)
        place.unlink()


def test_stated_gpus_get_machine_code_and_ptx(monkeypatch):
    monkeypatch.setenv("JAXSPLICE_CUDA_ARCHS", "8.0; sm_90a")
    assert cuda_toolchain.architecture_flags([], saving=True) == [
        "-gencode=arch=compute_80,code=[sm_80,compute_80]",
        "-gencode=arch=compute_90a,code=[sm_90a,compute_90a]",
    ]
    assert cuda_toolchain.architecture_flags(["-arch=sm_86"], saving=True) == []
    monkeypatch.setenv("JAXSPLICE_CUDA_ARCHS", "hopper")
    with pytest.raises(js.BuildError, match="JAXSPLICE_CUDA_ARCHS is 'hopper'"):
        cuda_toolchain.architecture_flags([], saving=False)
