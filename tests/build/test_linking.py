"""`libraries=` and `sources=`."""

import ctypes
import ctypes.util
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import require

import jaxsplice as js


def calling(name, header=None):
    top = f'extern "C" {{\n#include <{header}>\n}}' if header else f'extern "C" int {name}();'
    return f"{top}\nvoid value(int32_t& y) {{ y = {name}(); }}", "value() -> i32"


def test_lapack_under_vmap(compiler, x64):
    require(ctypes.util.find_library("lapack"), "LAPACK")
    lib = js.native(
        """
        extern "C" void dgesv_(int*, int*, double*, int*, int*, double*, int*, int*);
        void solve(js::Context& context, js::Out<double, 2> a, js::Out<double, 2> b) {
          int n = a.shape(0), k = b.shape(1), info;
          dgesv_(&n, &k, a.data(), &n, context.scratch<int>(n), b.data(), &n, &info);
        }
        """,
        "solve(a: f64[n, n].F, b: f64[n, k].F) -> (a, b)",
        libraries=["lapack"],
    )
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(6, 5, 5)), rng.normal(size=(5, 3))
    _, x = jax.jit(jax.vmap(lib.solve, (0, None)))(a, b)
    np.testing.assert_allclose(x, np.linalg.solve(a, b), rtol=1e-9)


@pytest.mark.parametrize("place", ["given", "conda", "venv", "wheel", "pkgconfig", "path"])
def test_each_place_gives_the_library_and_its_header(place, tmp_path, monkeypatch, make_library):
    prefix = tmp_path / "nvidia" / "thing" if place == "wheel" else tmp_path / "my prefix"
    file = f"lib{place}.so.9" if place == "wheel" else f"lib{place}.so"
    code = f"int {place}(void) {{ return {len(place)}; }}"
    path = make_library(prefix / "lib" / file, code, f"-Wl,-soname,{file}")
    (prefix / "include").mkdir()
    (prefix / "include" / "thing.h").write_text(f"int {place}(void);")
    options = {"libraries": [path if place == "path" else place]}
    if place == "given":
        options["library_dirs"] = [prefix / "lib"]
    elif place in ("conda", "venv"):
        monkeypatch.setenv({"conda": "CONDA_PREFIX", "venv": "VIRTUAL_ENV"}[place], str(prefix))
    elif place == "wheel":
        monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])
    elif place == "pkgconfig":
        require(shutil.which("pkg-config"), "pkg-config")
        (tmp_path / "pkgconfig.pc").write_text(
            "Name: thing\nDescription: thing\nVersion: 1\n"
            f'Cflags: "-I{prefix}/include"\nLibs: "-L{prefix}/lib" -lpkgconfig\n'
        )
        monkeypatch.setenv("PKG_CONFIG_PATH", str(tmp_path))
    assert js.native(*calling(place, "thing.h"), **options).value() == len(place)


@pytest.mark.parametrize("with_sources", [False, True])
def test_pkg_configs_compiler_flags_reach_the_linker(tmp_path, monkeypatch, with_sources):
    require(shutil.which("pkg-config"), "pkg-config")
    (tmp_path / "team.pc").write_text("Name: t\nDescription: t\nVersion: 1\nCflags: -fopenmp\n")
    (tmp_path / "other.c").write_text("int other;")
    monkeypatch.setenv("PKG_CONFIG_PATH", str(tmp_path))
    source = """#include <omp.h>
    void value(int32_t& y) {
    #pragma omp parallel num_threads(2)
    #pragma omp single
      y = omp_get_num_threads();
    }"""
    sources = [tmp_path / "other.c"] * with_sources
    assert js.native(source, "value() -> i32", libraries="team", sources=sources).value() == 2


def test_a_library_that_needs_its_neighbour(tmp_path, make_library):
    make_library(tmp_path / "libinner.so", "int inner(void) { return 4; }")
    code = "int inner(void); int outer(void) { return inner() + 1; }"
    make_library(tmp_path / "libouter.so", code, f"-L{tmp_path}", "-linner")
    assert js.native(*calling("outer"), libraries="outer", library_dirs=tmp_path).value() == 5


def test_a_changed_archive_is_linked_again(tmp_path, make_library):
    for number in (1, 2):
        make_library(tmp_path / "libfixed.a", f"int fixed(void) {{ return {number}; }}")
        lib = js.native(*calling("fixed"), libraries=["fixed"], library_dirs=[tmp_path])
        assert lib.value() == number


def test_a_changed_shared_library_warns(tmp_path, make_library):
    path = make_library(tmp_path / "libmoving.so", "int moving(void) { return 1; }")
    js.native(*calling("moving"), libraries=[path])
    make_library(path, "int moving(void) { return 2; }")
    with pytest.warns(RuntimeWarning, match="Restart Python"):
        js.native(*calling("moving"), libraries=[path])


def test_a_missing_library_lists_where_we_looked(tmp_path):
    with pytest.raises(js.BuildError) as caught:
        js.native(*calling("f"), libraries=["absent"], library_dirs=[tmp_path])
    for part in ("libabsent.so", str(tmp_path), "pkg-config", "/usr/lib", "library_dirs="):
        assert part in str(caught.value)


def test_undefined_symbols(compiler, tmp_path, make_library):
    path = make_library(tmp_path / "libloaded.so", "int loaded(void) { return 1; }")
    ctypes.CDLL(path, os.RTLD_GLOBAL)
    make_library(tmp_path / "libplain.a", "int plain_c(int x) { return x; }")
    source = """
    extern "C" int loaded();
    int plain_c(int);
    namespace far { int away(double); }
    void value(int32_t& y) { y = loaded() + plain_c(1) + far::away(1); }
    """
    with pytest.raises(js.BuildError) as caught:
        js.native(source, "value() -> i32", library_dirs=[tmp_path])
    for part in ("loaded, defined in libloaded", "far::away(double)", 'extern "C"', "libraries=["):
        assert part in str(caught.value)


def test_a_clash_with_an_older_standard_library(tmp_path, make_library):
    """Links against a stand-in for a libstdc++ that is newer than the one in this process."""
    (tmp_path / "versions").write_text("GLIBCXX_3.4.99 { global: newest; };")
    options = ["-Wl,-soname,libstdc++.so.6", f"-Wl,--version-script={tmp_path / 'versions'}"]
    path = make_library(tmp_path / "libnewer.so", "int newest(void) { return 1; }", *options)
    ctypes.CDLL("libstdc++.so.6")
    with pytest.raises(js.BuildError, match=r"GLIBCXX_3.4.99.*the older /.*LD_PRELOAD=/"):
        js.native(*calling("newest"), flags=["-static-libstdc++", "-Wl,--no-as-needed", str(path)])


def test_c_cxx_and_fortran_sources_are_cached_one_by_one(compiler, tmp_path, processes):
    require(shutil.which("gfortran"), "gfortran")
    files = {
        "user.f90": "integer function from_fortran() bind(c)\n use base\n from_fortran = k\nend",
        "base.f90": "module base\n integer, parameter :: k = 100\nend module",
        "old.f": "      SUBROUTINE OLD(N)\n      CHARACTER*4 S\n      WRITE(S,'(I4)') 1000\n"
        "      READ(S,*) N\n      END",
        "plain.c": "int from_c(void) { int new = 10; return new; }",
        "more.cpp": "int from_cxx() { return 1; }",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    source = """
    extern "C" { int from_fortran(); int from_c(); void old_(int*); }
    int from_cxx();
    void value(int32_t& y) { old_(&y); y += from_fortran() + from_c() + from_cxx(); }
    """

    def rebuilt():
        processes.clear()
        sources = [tmp_path / name for name in files]
        lib = js.native(source, "value() -> i32", sources=sources, flags=["-std=c++20"])
        words = [os.path.basename(word) for command in processes for word in command]
        return int(lib.value()), sorted(set(words) & set(files))

    assert rebuilt() == (1111, sorted(files))
    assert rebuilt() == (1111, [])
    assert not processes
    (tmp_path / "plain.c").write_text("int from_c(void) { return 20; }")
    assert rebuilt() == (1121, ["plain.c"])
    (tmp_path / "base.f90").write_text(files["base.f90"].replace("100", "200"))
    assert rebuilt() == (1221, ["base.f90", "user.f90"])


def test_the_kernel_may_be_in_sources_alone(tmp_path):
    path = tmp_path / "kernel.cc"
    path.write_text("#include <jaxsplice.h>\nvoid last(js::In<float, 1> x, float& y) { y = x(2); }")
    assert js.native(None, "last(x: f32[3]) -> f32", sources=[path]).last(np.ones(3, "f")) == 1
    path.write_text("\noops")
    with pytest.raises(js.BuildError, match=f"{path}:2"):
        js.native(None, "last(x: f32[3]) -> f32", sources=[path])


def test_a_library_exports_only_its_entries(cache):
    js.native("int shared; void value(int32_t& y) { y = shared; }", "value() -> i32")
    (path,) = cache.glob("*/*.so")
    listed = subprocess.check_output(["nm", "-D", "--defined-only", path], text=True)
    assert "js_kernel_0" in listed
    assert "shared" not in listed


@pytest.mark.parametrize(
    "flags",
    [
        "-L{0} -lg",
        "-L {0} -l g",
        "{0}/libg.a",
        "-Wl,--whole-archive,{0}/libg.a,--no-whole-archive",
        "@{0}/rsp",
    ],
)
def test_an_archive_that_only_flags_name_is_watched_too(flags, tmp_path):
    (tmp_path / "rsp").write_text(f"-L{tmp_path} -lg")
    for value in (1, 2):
        (tmp_path / "g.c").write_text(f"int g(void) {{ return {value}; }}")
        subprocess.run("cc -fPIC -c g.c && ar rcs libg.a g.o", shell=True, cwd=tmp_path, check=True)
        assert js.native(*calling("g"), flags=flags.format(tmp_path)).value() == value
