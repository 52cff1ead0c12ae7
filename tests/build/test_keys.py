"""A library's key comes from the user's inputs, and never names two builds in one process."""

import ctypes
import shutil
import sys

import jax
import pytest
from support import require, run_python

import jaxsplice as js
from jaxsplice import _cli
from jaxsplice._build.binary import from_source
from jaxsplice._build.compile import headers, plan
from jaxsplice._build.declarations import declare
from jaxsplice._build.request import Request
from jaxsplice._build.source import Source

VALUE = "value() -> i32"
PROJECT = {
    "src/main.cc": '#include "../shared.h"\n#include <cmath>\n#include <a.h>\n#include <b.h>\n'
    'extern "C" int other();\nvoid value(int32_t& y) { y = SHARED + A + B + other(); }',
    "shared.h": "#define SHARED 1",
    "include/a.h": "#define A 10",
    "flagged/b.h": "#define B 100",
    "other/other.c": '#include "other.h"\nint other(void) { return OTHER; }',
    "other/other.h": "#define OTHER 1000",
}


def project(folder):
    for name, text in PROJECT.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def build(folder):
    return js.native(
        folder / "src/main.cc",
        VALUE,
        sources=[folder / "other/other.c"],
        include_dirs=[folder / "include"],
        flags=["-isystem", str(folder / "flagged"), f"-Wl,-rpath,{folder}", f"-L{folder}"],
    )


def identity(lib):
    return type(lib)._code_of(lib).cpu.identity


def export(lib):
    return jax.export.export(jax.jit(lib.value), disabled_checks=js.export_checks())()


def compiler_with(tmp_path, monkeypatch, options):
    path = tmp_path / "cxx"
    path.write_text(f'#!/bin/sh\nexec c++ {options} "$@"\n')
    path.chmod(0o755)
    monkeypatch.setenv("CXX", str(path))


def test_the_recipe_of_a_key_never_changes():
    """Stored programs hold keys, so a new value here would orphan them all."""
    lib = js.native("void value(int32_t& y) { y = 1; }", VALUE, flags=["-O2"])
    assert identity(lib).key == "d3df17b653719972dcafeb17014614a8"


def test_our_stop_for_fortran_is_not_in_the_key(tmp_path):
    require(shutil.which("gfortran"), "gfortran")
    (path := tmp_path / "never.f90").write_text("subroutine never\n  stop\nend\n")
    lib = js.native("void value(int32_t& y) { y = 1; }", VALUE, sources=[path])
    assert identity(lib).key == "b0aeffe76f13d585bc363e13691aab56"


def test_our_cmath_is_not_in_the_key():
    """It changes with jaxsplice, and each C++ library reads it differently."""
    request = Request(declare([VALUE], None), Source("#include <cmath>\nvoid value(int32_t&) {}"))
    assert from_source.build(request).product.own_paths == ()


def test_the_key_survives_another_folder_compiler_and_jaxsplice(tmp_path, monkeypatch):
    require(shutil.which("clang++"), "clang++")
    monkeypatch.setenv("CXX", "g++")
    first = build(project(tmp_path / "first"))
    (tmp_path / "program").write_bytes(export(first).serialize())

    ours = shutil.copytree(headers.INCLUDE, tmp_path / "first" / "src" / "venv")
    with open(ours / "jaxsplice.h", "a") as file:
        file.write('extern "C" [[gnu::used, gnu::weak]] int js_later_version() { return 2; }\n')
    with monkeypatch.context() as patch:
        patch.setattr(headers, "INCLUDE", ours)
        patch.setattr(plan, "INCLUDE", ours)
        upgraded = identity(build(tmp_path / "first"))
    assert upgraded.key == identity(first).key
    assert upgraded.digest != identity(first).digest

    code = f"""
        from pathlib import Path
        import runpy
        runpy.run_path({__file__!r})["build"](Path({str(project(tmp_path / "second"))!r}))
        data = open({str(tmp_path / "program")!r}, "rb").read()
        print(jax.export.deserialize(bytearray(data)).call())
        """
    assert run_python(code, env={"CXX": "clang++", "JAXSPLICE_DEBUG": "1"}) == "1111\n"


def test_each_file_of_the_users_changes_the_key(tmp_path):
    keys = {identity(build(project(tmp_path))).key}
    for name, text in PROJECT.items():
        (tmp_path / name).write_text(text + "\n// Edited.")
        keys.add(identity(build(tmp_path)).key)
    assert len(keys) == len(PROJECT) + 1


def test_fortran_files_and_their_includes_are_in_the_key(tmp_path):
    require(shutil.which("gfortran"), "gfortran")

    def key(name, number):
        (folder := tmp_path / name).mkdir()
        (folder / "body.inc").write_text(f"y = {number}\n")
        (folder / "f.f90").write_text("subroutine f(y)\ninteger y\ninclude 'body.inc'\nend\n")
        source = 'extern "C" void f_(int*); void value(int32_t& y) { f_(&y); }'
        return identity(js.native(source, VALUE, sources=[folder / "f.f90"])).key

    assert key("first", 1) == key("moved", 1) != key("edited", 2)


def test_builds_with_one_key_keep_their_own_code(tmp_path, monkeypatch):
    libs = []
    for number in (1, 2):
        (tmp_path / "toolchain").mkdir(exist_ok=True)
        (tmp_path / "toolchain" / "theirs.h").write_text(f"#define THEIRS {number}")
        compiler_with(tmp_path, monkeypatch, f"-isystem {tmp_path}/toolchain")
        libs.append(js.native("#include <theirs.h>\nvoid value(int& y) { y = THEIRS; }", VALUE))
    assert identity(libs[0]).key == identity(libs[1]).key
    assert [lib.value() for lib in libs] == [export(lib).call() for lib in libs] == [1, 2]

    with pytest.raises(js.BuildError, match="changed since"):
        js.save(libs[0], tmp_path / "saved")
    js.save(libs[1], tmp_path / "saved")
    assert js.load(tmp_path / "saved").value() == 2
    (tmp_path / "program").write_bytes(export(libs[1]).serialize())
    code = f"""
        js.load({str(tmp_path / "saved")!r})
        data = open({str(tmp_path / "program")!r}, "rb").read()
        print(jax.export.deserialize(bytearray(data)).call())
        """
    assert run_python(code) == "2\n"


def test_a_rebuilt_archive_and_a_saved_file_keep_their_own_code(tmp_path, make_library):
    source, libs = 'extern "C" int kept(); void value(int32_t& y) { y = kept(); }', []
    for number in (1, 2):
        path = make_library(tmp_path / "libkept.a", f"int kept(void) {{ return {number}; }}")
        libs.append(js.native(source, VALUE, libraries=[path]))
    make_library(path, "int kept(void) { return 3; }")
    (tmp_path / "kept.cc").write_text(source)
    assert _cli.main(["build", str(tmp_path / "kept.cc"), VALUE, "-l", str(path)]) == 0
    libs.append(js.load(tmp_path / "kept.jsl"))
    assert len({identity(lib).key for lib in libs}) == 1
    assert [lib.value() for lib in libs] == [1, 2, 3]


def test_a_mark_in_a_header_is_still_seen(tmp_path):
    (tmp_path / "marked.h").write_text("JS_KERNEL void value(int32_t& y) { y = 1; }")
    for _ in ("cold", "warm"):
        lib = js.native("#include <marked.h>", VALUE, include_dirs=[tmp_path])
        assert type(lib)._code_of(lib).generated.contents.titles == ["value"]


def test_a_cpu_only_library_runs_no_cuda_code(tmp_path):
    files = set()
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        js.save(lib := build(project(tmp_path)), tmp_path / "saved")
        assert lib.value() == js.load(tmp_path / "saved").value() == 1111
        assert js.extern("(x: f32) -> f32", ctypes.CDLL("libm.so.6").fabsf)(-1.0) == 1
    finally:
        sys.setprofile(None)
    ours = {file.rpartition("/jaxsplice/")[2] for file in files if "/jaxsplice/_" in file}
    assert ours and not [file for file in ours if "cuda" in file]
