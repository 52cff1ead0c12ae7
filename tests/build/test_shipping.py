"""js.save, js.load, and the example of a wheel."""

import contextlib
import dataclasses
import json
import os
import shutil
import struct
import subprocess
import sys

import jax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT, run_python

import jaxsplice as js
from jaxsplice._build.binary import archive, loader, portable
from jaxsplice._os import system

SOURCE = """
template <class T> void scale(T x, int64_t k, T& y) { y = k * x; }
void level(int32_t& y) {
#if defined(__AVX512F__)
  y = 4;
#elif defined(__AVX2__)
  y = 3;
#else
  y = 1;
#endif
}
struct Box { int64_t n; void get(int32_t& y) const { y = n; } };
"""
SIGNATURES = (
    "scale(x: T, *, k: int = 3) -> T",
    "level() -> i32",
    "class Box(n: int)",
    "Box.get() -> i32",
)
on_x86 = pytest.mark.skipif(system.this_cpu().machine != "x86_64", reason="not x86-64")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "sa ved é.jsl"
    js.save(js.native(SOURCE, *SIGNATURES, types={"T": ["f32", "i32"]}), path)
    return path


def test_it_runs_with_no_compiler_and_serves_an_exported_program(saved, tmp_path):
    lib = js.native(SOURCE, *SIGNATURES, types={"T": ["f32", "i32"]})
    export = jax.export.export(jax.jit(lib.scale), disabled_checks=js.export_checks())
    (tmp_path / "program").write_bytes(export(jax.ShapeDtypeStruct((), "float32")).serialize())
    printed = run_python(
        f"""
        lib = js.load({str(saved)!r})
        data = open({str(tmp_path / "program")!r}, "rb").read()
        program = jax.export.deserialize(bytearray(data))
        print(lib.scale(jnp.arange(3)), lib.Box(n=7).get(), program.call(np.float32(2)))
        """,
        env={"PATH": "", "CXX": "absent", "JAXSPLICE_CACHE_DIR": str(tmp_path / "unused")},
    )
    assert printed == "[0 3 6] 7 6.0\n"
    assert not (tmp_path / "unused").exists()


@on_x86
def test_the_fastest_build_that_the_cpu_can_run_is_chosen(saved, monkeypatch):
    cpu, packed = system.this_cpu(), archive.read(saved.read_bytes(), "saved")
    assert packed.builds[-1].features == ()
    best = 4 if "avx512vl" in cpu.features else 3 if "avx2" in cpu.features else 1
    for number, (features, level) in enumerate([(cpu.features, best), (cpu.features - {"fma"}, 1)]):
        other = dataclasses.replace(cpu, features=features)
        monkeypatch.setattr(system, "this_cpu", lambda other=other: other)
        path = saved.with_name("copy")  # Under its own key, as this process has the original.
        path.write_bytes(archive.write(dataclasses.replace(packed, key=f"level{number}")))
        assert js.load(path).level() == level


@on_x86
def test_flags_that_need_a_newer_cpu_are_recorded(tmp_path, monkeypatch):
    lib = js.native("void f() {}", "f()", flags=["-march=native", "-msse4.2"])
    js.save(lib, tmp_path / "f")
    old = dataclasses.replace(system.this_cpu(), features=frozenset({"pni", "ssse3"}))
    monkeypatch.setattr(system, "this_cpu", lambda: old)
    with pytest.raises(js.BuildError, match=r"need \['popcnt', 'sse41', 'sse42'\]"):
        js.load(tmp_path / "f")


def test_a_loaded_library_can_be_saved(saved, tmp_path):
    js.save(js.load(saved), tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == saved.read_bytes()
    with pytest.raises(TypeError, match="whole library"):
        js.save(js.load(saved).scale, tmp_path / "op")


def test_what_is_saved_is_what_was_built(tmp_path):
    (tmp_path / "k.h").write_text("void f(int32_t& y) { y = 1; }")
    lib = js.native("#include <k.h>", "f() -> i32", include_dirs=[tmp_path])
    (tmp_path / "k.h").write_text("void f(int32_t& y) { y = 2; }")
    with pytest.raises(js.BuildError, match="changed since"):
        js.save(lib, tmp_path / "f")


def test_a_shared_library_may_travel_beside_the_file(tmp_path, make_library):
    before, after = tmp_path / "before", tmp_path / "after"
    code = "int moved(void) { return 9; }"
    path = make_library(before / "libmoved.so.1", code, "-Wl,-soname,libmoved.so.1")
    source = 'extern "C" int moved(); void f(int32_t& y) { y = moved(); }'
    js.save(js.native(source, "f() -> i32", libraries=[path]), before / "f")
    before.rename(after)
    shutil.copy(after / "f", tmp_path / "alone")
    printed = run_python(
        f"""
        try:
            js.load({str(tmp_path / "alone")!r})
        except js.BuildError as error:
            print(error)
        print(js.load({str(after / "f")!r}).f())
        """
    )
    assert "needs is missing: libmoved.so.1" in printed
    assert printed.endswith("\n9\n")


def test_files_that_are_refused(saved, tmp_path):
    data, path = saved.read_bytes(), tmp_path / "bad"
    packed = archive.read(data, "saved")
    cases = [
        (b"", "not a jaxsplice library"),
        (packed.builds[0].code, "not a jaxsplice library"),
        *((data[:size], "truncated") for size in (5, 30, 200, len(data) // 2, len(data) - 1)),
        (data[:5000] + bytes([data[5000] ^ 1]) + data[5001:], "damaged"),
        (data[:12] + struct.pack("<I", archive.VERSION + 1) + data[16:], "newer jaxsplice"),
        (archive.write(dataclasses.replace(packed, machine="vax")), "built for 'vax'"),
    ]
    for contents, problem in cases:
        path.write_bytes(contents)
        with pytest.raises(js.BuildError, match=problem):
            js.load(path)
    with pytest.raises(js.BuildError, match="No such file"):
        js.load(tmp_path / "absent")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=4,
)


@settings(max_examples=150)
@given(data=st.data())
def test_a_fuzzed_manifest_gives_our_error_or_the_right_result(saved, data):
    """The checksum is made right, so that the reader behind it is what is tested."""
    contents = saved.read_bytes()
    (length,) = struct.unpack_from("<I", contents, 16)
    manifest, code = json.loads(contents[20 : 20 + length]), contents[20 + length : -32]
    parent = manifest
    while True:
        places = list(parent) if isinstance(parent, dict) else range(len(parent))
        place = data.draw(st.sampled_from(places))
        if not (
            parent[place] and isinstance(parent[place], dict | list) and data.draw(st.booleans())
        ):
            break
        parent = parent[place]
    if data.draw(st.booleans()):
        parent[place] = data.draw(JSON)
    else:
        del parent[place]
    text = json.dumps(manifest).encode()
    path = saved.with_name("fuzzed")
    path.write_bytes(archive.seal(text[: data.draw(st.sampled_from([None] * 9 + [40]))], code))
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(js.BuildError):
        # The baseline is safe whatever the manifest now says that the others need.
        patch.setattr(portable, "choose", lambda saved, name: saved.builds[-1])
        patch.setattr(loader, "opened", {})
        assert js.load(path).scale(2.0) == 6


def test_the_wheel_example_runs_with_no_compiler(tmp_path):
    python = [sys.executable, "-m"]
    build = [*python, "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT / "examples" / "wheel", check=True)
    (wheel,) = tmp_path.glob("smooth-1.0-py3-none-linux_*.whl")
    subprocess.run([*python, "installer", "--prefix", tmp_path / "env", wheel], check=True)
    (package,) = tmp_path.glob("env/**/smooth")
    search = os.pathsep.join(filter(None, [str(package.parent), os.environ.get("PYTHONPATH")]))
    printed = run_python(
        "import smooth; print(*jax.value_and_grad(smooth.softplus)(0.0))",
        env={"PATH": "", "PYTHONPATH": search, "JAXSPLICE_CACHE_DIR": str(tmp_path / "none")},
    )
    assert [float(word) for word in printed.split()] == pytest.approx([0.693147, 0.5], abs=1e-6)
