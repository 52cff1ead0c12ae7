"""A large batch of small items gets a build with its sizes as constants."""

import jax
import numpy as np
import pytest

import jaxsplice as js

# The last result says whether the compiler knew the size.
SOURCE = """
#include <iostream>
#include <cmath>
__attribute__((always_inline)) inline
void f(js::In<float, 2> a, js::In<float, 1> x, js::Out<float, 1> y, bool& known) {
  const int64_t n = x.shape(0);
  known = __builtin_constant_p(n);
  for (int64_t i = 0; i < y.size(); ++i) {
    y(i) = std::exp(a(i, 0)) * SCALE;
    for (int64_t j = 0; j < x.size(); ++j) y(i) += a(i, j) * x(j);
  }
}
"""
PLAIN = "#define SCALE 1\n" + SOURCE
SIGNATURE = "f(a: f32[m, n], x: f32[n]) -> (f32[m], bool)"


def run(op, items, m=3, n=4, scale=1):
    """The result, which is checked, and whether a sized build gave it."""
    random = np.random.default_rng(0)
    a, x = (random.normal(size=each).astype("f")[:items] for each in [(9000, m, n), (9000, n)])
    y, known = op(a, x)
    expected = np.exp(a[..., 0]) * scale + np.einsum("bij,bj->bi", a, x)
    np.testing.assert_allclose(y, expected, 1e-5, 1e-5)
    return np.asarray(y), bool(known.all())


def test_it_gives_the_bits_of_the_general_kernel(compiler):
    op = js.native(PLAIN, SIGNATURE).f
    (large, sized), (small, also) = run(op, 9000), run(op, 500)
    assert (sized, also) == (True, False)
    np.testing.assert_array_equal(large[:500], small)


def test_each_small_size_is_built_once(processes):
    op = js.native(PLAIN, SIGNATURE).f
    assert run(op, 9000, m=20, n=2)[1]
    processes.clear()
    assert run(op, 8000, m=30, n=2)[1]
    assert not run(op, 2000, m=17, n=17)[1]
    assert processes == []


@pytest.mark.parametrize(
    ("kind", "flags"), [("float", []), ("static float", ["-Wl,-x"])], ids=["named", "nameless"]
)
def test_a_library_with_state_is_never_built_twice(kind, flags):
    source = kind + " SCALE = 1;\nvoid set(float x) { SCALE = x; }\n" + SOURCE
    source = source.replace("#include <iostream>", "")  # Its initializer could give it away.
    lib = js.native(source, SIGNATURE, "set(x: f32)", flags=flags)
    lib.set(5.0)
    js.sync()
    assert not run(lib.f, 9000, scale=5)[1]


@pytest.mark.parametrize(
    ("extra", "options"),
    [
        ("", {"flags": ["-s"]}),
        ("", {"math": "strict"}),
        ("", {"parallel": False}),
    ],
    ids=["stripped", "strict", "serial"],
)
def test_libraries_that_keep_the_general_kernel(extra, options):
    assert not run(js.native(PLAIN + extra, SIGNATURE, **options).f, 9000)[1]


def test_a_header_that_has_changed_is_not_used(tmp_path):
    (tmp_path / "scale.h").write_text("#define SCALE 2\n")
    op = js.native('#include "scale.h"\n' + SOURCE, SIGNATURE, include_dirs=[tmp_path]).f
    (tmp_path / "scale.h").write_text("#define SCALE 30\n")
    assert not run(op, 9000, scale=2)[1]


def test_the_general_kernel_serves_exports_and_machines_with_no_compiler(monkeypatch, processes):
    op = js.native(PLAIN, SIGNATURE).f
    processes.clear()
    export = jax.export.export(jax.jit(lambda *xs: op(*xs)), disabled_checks=js.export_checks())
    assert not run(lambda *xs: export(*xs).call(*xs), 9000, n=5)[1]
    monkeypatch.setenv("CXX", "/nowhere/c++")
    assert not run(op, 9000, n=5)[1]
    assert processes == []


def test_initializers_run_once(capfd):
    greets = (
        'namespace { struct Greeter { Greeter() { std::cout << "hello" << std::endl; } } one; }'
    )
    assert run(js.native(PLAIN + greets, SIGNATURE).f, 9000)[1]
    assert capfd.readouterr().out == "hello\n"
