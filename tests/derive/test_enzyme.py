"""derive="enzyme" against twins in pure JAX, and each way in which it fails."""

import functools
import struct
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import require, run_python
from twins import assert_close, assert_same_derivatives, like

import jaxsplice as js
from jaxsplice._build.enzyme import ir, wheels
from jaxsplice._cli import main

HERE = Path(__file__).parent
KINDS = np.array([0, 1, 1, 0, 1], np.int32)
SIGNATURES = (
    "energy(x: f64[n, 3], kind: i32[n], eps: f64) -> f64",
    "guarded(x: T) -> T",
    "advance(state: f64[n], dt: f64, *, steps: int) -> (state, f64, i32)",
    "layer(w: f64[..., m, n].F, x: f64[..., n]) -> f64[..., m, n].F",
    "tabled(x: f64) -> f64",
    "recurrent(w: f64[n], start: f64[n], *, steps: int) -> f64",
    "delayed(x: f64[n], *, steps: int) -> f64",
    "checked(x: f64, *, steps: int) -> f64",
    "sorted(x: f64[n]) -> f64[n]",
    "quick(x: f64[n]) -> f64[n]",
    "cubed(x: f64[n]) -> f64[n]",
    "masked(x: f64[n]) -> f64[n]",
    "origin(x: f64[n]) -> f64",
    "roots(x: f64[n]) -> f64[n]",
)
REFUSALS = {
    "outside": r"call of significand, whose source .* at .*refused.cc:8\n +y = significand",
    "bits": r"and as an integer, at .*refused.cc:14",
    "factorial": "crashed, as it does on lgamma",
    "moved": r"a call of memmove, at .*refused.cc:\d+",
    "buffered": "static variable, .*: powers",
    "lazy": "static variable, .*: order",
    "modelled": "call through: model",
    "gamma_of": "cannot differentiate tgamma",
    "listed": "such as std::list",
}


@pytest.fixture(scope="module", autouse=True)
def _installed():
    require(wheels.folder().is_dir(), "Enzyme")


@pytest.fixture(scope="module")
def lib():
    return js.native(HERE / "untemplated.cc", *SIGNATURES, derive="enzyme")


@pytest.fixture(scope="module")
def refused():
    signatures = (f"{name}(x: f64) -> f64" for name in [*REFUSALS, "chosen"])
    return js.native(HERE / "refused.cc", *signatures, derive="enzyme")


def draw(*shapes, dtype=float):
    return like(tuple(np.zeros(shape, dtype) for shape in shapes), 7)


def test_untemplated_code_to_third_order(lib):
    def twin(x, eps):
        i, j = np.tril_indices(len(x), -1)
        squared = 1 + ((x[i] - x[j]) ** 2).sum(-1)
        return (jnp.where(KINDS[i] == KINDS[j], eps, 1 / eps) / jnp.sqrt(squared)).sum()

    ours = lambda x, eps: lib.energy(x, KINDS, eps)  # noqa: E731
    assert_same_derivatives(ours, twin, draw((5, 3), ()), "f", "r", "rf", "rrr", "fff")


def test_float32_with_nan_in_a_branch_not_taken(lib):
    def twin(x):
        safe = jnp.where(x > 0, x, 1)
        return jnp.where(x > 0, jnp.sqrt(safe) * jnp.log(safe), 0.1 * jnp.tanh(x))

    arguments = draw((37,), dtype=np.float32)
    assert_same_derivatives(lib.guarded, twin, arguments, "f", "r", tolerance=1e-5)


@pytest.mark.parametrize("size", [6, 0])
def test_in_place_and_integer_results_statics_and_vectors(lib, size):
    def ours(state, dt):
        return lib.advance(state, dt, steps=3)[:2]

    def twin(state, dt):
        for _ in range(3):
            state = state + dt * jnp.cos(state[:1] * state)
        return state, dt + state @ state

    arguments = draw((size,), ())
    assert_same_derivatives(ours, twin, arguments, "f", "r")
    assert jax.jvp(functools.partial(lib.advance, steps=3), arguments, arguments)[0][2] == 3


def test_context_column_major_arrays_and_a_function_that_takes_the_batch(lib):
    def twin(w, x):
        rows = w * (x * x)[..., None, :]
        return jnp.sin(rows * rows[..., :1])

    assert_same_derivatives(lib.layer, twin, draw((2, 4, 3), (3,)), "f", "r")


def test_global_tables_convergence_and_stop_gradient_to_second_order(lib):
    def twin(x):
        waves = jnp.sin(jnp.sqrt(x)[:, None] * jnp.array([0.5, 1.5, 2.5]))
        return waves @ jnp.array([3.0, 2, 1]) * (jax.lax.stop_gradient(x * x) + x)

    assert_same_derivatives(lib.tabled, twin, (jnp.linspace(2, 9, 5),), "rr", tolerance=1e-9)


def test_a_pointer_that_may_or_may_not_have_a_derivative_leaves_the_inputs_alone(lib):
    def twin(w, state):
        for _ in range(3):
            state = jnp.tanh(w * state + state[0])
        return state[-1]

    w, start = draw((4,), (4,))
    before = np.array(start)
    assert_close(jax.grad(lib.recurrent)(w, start, steps=3), jax.grad(twin)(w, start))
    np.testing.assert_array_equal(start, before)


def test_copies_that_overlap_and_empty_loops(lib):
    def twin(line):
        for _ in range(3):
            line = jnp.stack([line[1] + line[3], line[1], line[2], line[3] * jnp.cos(line[2])])
        return line[0] * line[1] + line[3]

    assert_same_derivatives(functools.partial(lib.delayed, steps=3), twin, draw((4,)), "r")


@pytest.mark.parametrize("name", ["sorted", "quick"])
def test_sorts(lib, name):
    for size in (24, 33, 1000):
        assert_same_derivatives(getattr(lib, name), jnp.sort, draw((size,)), "r")


def test_a_delete_that_two_allocations_share(lib):
    assert_same_derivatives(lib.cubed, lambda x: x**3, draw((100,)), "r", "rf")


def test_nan_that_passes_through_memory_and_is_not_used(lib):
    def twin(x):
        a = jnp.where(x < 0, 0.5, x)
        log = jnp.log(a)
        terms = jnp.sqrt(a) + jnp.arcsin(a) + jnp.exp(-1e3 * a) + jnp.log1p(a) + jnp.sin(log)
        terms += jnp.tanh(log) + jnp.cbrt(a + 1) + jnp.arctan2(log, a) + log * a + a
        return jnp.where(x < 0, x[0] ** 2, terms * jnp.sqrt(a))

    x = jnp.array([0.3, -1, 0.7, -2, 0.1] * 8)
    assert_same_derivatives(lib.masked, twin, (x,), "f", "r", "rf")


@pytest.mark.parametrize("mode", [jax.grad, jax.jacfwd])
def test_pow_and_hypot_at_zero(lib, mode):
    assert_close(mode(lib.origin)(jnp.array([0.0, 0, 2, 3])), jnp.array([1.0, 0, 0, 0]))


@pytest.mark.parametrize("mode", [jax.jacrev, jax.jacfwd])
def test_the_slope_of_a_root_at_zero_is_infinite_and_poisons_no_other(lib, mode):
    np.testing.assert_allclose(mode(lib.roots)(jnp.array([0.0, 2])), np.diag([np.inf, 1.5]))


def test_complex_numbers():
    source = """void f(std::complex<double> z, double k, std::complex<double>& w) {
      w = z * z / (k + std::conj(z)) + std::norm(z);
    }"""
    op = js.native(source, "f(z: c128, k: f64) -> c128", derive="enzyme").f
    twin = lambda z, k: z * z / (k + jnp.conj(z)) + z * jnp.conj(z)  # noqa: E731
    assert_same_derivatives(op, twin, (*draw((5,), dtype=complex), 3.0), "f", "r")


def test_a_c_file_in_a_saved_library(tmp_path):
    (tmp_path / "cube.c").write_text("double cube(double x) { return SCALE * x * x * x; }")
    source = 'extern "C" double cube(double); void f(double x, double& y) { y = cube(x); }'
    options = {"sources": [tmp_path / "cube.c"], "flags": "-DSCALE=2", "derive": "enzyme"}
    js.save(js.native(source, "f(x: f64) -> f64", **options), tmp_path / "f.jsl", derivatives=1)
    run_python(
        f"""
        jax.config.update("jax_enable_x64", True)
        f = js.load({str(tmp_path / "f.jsl")!r}).f
        assert jax.grad(f)(3.0) == jax.jvp(f, (3.0,), (1.0,))[1] == 54
        """,
        env={"CXX": "absent", "JAXSPLICE_ENZYME_DIR": str(tmp_path)},
    )


def test_a_throw_and_a_lack_of_memory_are_failures_that_leak_nothing():
    run_python(
        f"""
        import pathlib, pytest, resource
        from support import FAILURE
        jax.config.update("jax_enable_x64", True)
        source = pathlib.Path({str(HERE / "untemplated.cc")!r})
        checked = js.native(source, *{SIGNATURES}, derive="enzyme").checked
        slopes = jax.jit(jax.vmap(lambda x: jax.grad(checked)(x, steps=1)))

        def peak_after(failures):
            for _ in range(failures):
                with pytest.raises(FAILURE, match="x is negative"):
                    slopes(jnp.array([1.0, -1.0])).block_until_ready()
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

        before = peak_after(10)
        assert peak_after(200) - before < 50  # Each holds 2 MiB as it fails.
        with pytest.raises(FAILURE, match="out of memory"):
            jax.jit(lambda x: jax.grad(checked)(x, steps=1 << 44))(1.0).block_until_ready()
        assert np.allclose(slopes(jnp.ones(2)), 2 * np.cos(1))
        """
    )


@pytest.mark.parametrize("name", REFUSALS)
def test_refusals_are_short_and_name_the_cause(refused, name):
    with pytest.raises(js.BuildError, match=REFUSALS[name]) as caught:
        jax.grad(getattr(refused, name))(1.5)
    message = str(caught.value)
    assert len(message) < 800 and "_Z" not in message and "%" not in message


@pytest.mark.parametrize(("name", "mode"), [("swapped", jax.jacrev), ("exchanged", jax.jacfwd)])
def test_floats_that_are_moved_by_bytes_are_refused(name, mode):
    moving = js.native(HERE / "refused.cc", f"{name}(x: f64[n]) -> f64[n]", derive="enzyme")
    with pytest.raises(js.BuildError, match=r"byte by byte|buffer of bytes"):
        mode(getattr(moving, name))(jnp.ones(6))


def test_a_function_pointer_is_refused_in_forward_mode_alone(refused):
    assert jax.grad(refused.chosen)(2.0) == 32
    with pytest.raises(js.BuildError, match=r"function pointer returns: (square|cube)\(double\)"):
        jax.jvp(refused.chosen, (2.0,), (1.0,))


def test_a_constant_table_of_functions_is_refused():
    source = """double square(double x) { return x * x; }
    double cube(double x) { return x * x * x; }
    double (*const table[])(double) = {square, cube};
    void f(double x, double& y) { y = table[x > 1](x); }"""
    with pytest.raises(js.BuildError, match="call through: table"):
        jax.grad(js.native(source, "f(x: f64) -> f64", derive="enzyme").f)(2.0)


@pytest.mark.parametrize(("seconds", "message"), [("0.01", "after 0.01 s"), ("soon", "write sec")])
def test_the_time_limit(refused, monkeypatch, seconds, message):
    monkeypatch.setenv("JAXSPLICE_ENZYME_SECONDS", seconds)
    with pytest.raises(js.BuildError, match=message):
        jax.grad(refused.outside)(1.0)


def test_nothing_is_downloaded_unasked(refused, monkeypatch, tmp_path, capsys):
    assert main(["install", "enzyme"]) == 0
    assert str(wheels.folder()) in capsys.readouterr().out
    monkeypatch.setenv("JAXSPLICE_ENZYME_DIR", str(tmp_path))
    with pytest.raises(js.BuildError, match="jaxsplice install enzyme"):
        jax.grad(refused.outside)(1.0)
    assert main(["doctor"]) == 0
    assert "jaxsplice install enzyme" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_a_failed_install_leaves_no_folder(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("JAXSPLICE_ENZYME_DIR", str(tmp_path))
    monkeypatch.setattr(wheels, "_pip", lambda work: ["sh", "-c", "echo no network; exit 1"])
    assert main(["install", "enzyme"]) == 1
    assert "pip could not install Enzyme\nno network" in capsys.readouterr().err
    assert not any(each.is_dir() for each in tmp_path.iterdir())


@pytest.mark.skipif(np.finfo(np.longdouble).nmant != 63, reason="it needs x86's long double")
@pytest.mark.parametrize("number", ["0.000000e+00", "-1.000000e-01", "3.000000e+00", "-inf"])
def test_long_doubles_are_rewritten_exactly(number):
    bits = np.longdouble(number).tobytes()[9::-1].hex().upper()
    text = ir.for_llvmlite(f"  ret x86_fp80 {number}\n", is_strict=False, has_libraries=False)
    assert text.startswith(f"  ret x86_fp80 0xK{bits}\n")


def test_numbers_are_rewritten_exactly_and_strings_not_at_all():
    def bits(value):
        return "0x" + struct.pack(">d", value).hex().upper()

    template = '@s = c"fast 0.1"\n  call void @f(float {}, double {}, float {}, double {})\n'
    given = template.format("1.000000e-01", "1.000000e-01", "f0x40490FDB", "-inf")
    expected = template.format(*map(bits, [np.float32(0.1), 0.1, np.float32(np.pi), -np.inf]))
    assert ir.for_llvmlite(given, is_strict=False, has_libraries=False).startswith(expected)


def test_a_derivative_keeps_assert_exit_and_abort(tmp_path):
    (path := tmp_path / "check.c").write_text(
        "#include <stdlib.h>\nfloat checked(float x) { if (x == -3) exit(3); return x * x; }"
    )
    source = """#include <cassert>
    #include <cstdlib>
    #include <cstdio>
    extern "C" float checked(float);
    [[noreturn]] void die(const char* why) { std::fprintf(stderr, "%s\\n", why), std::exit(4); }
    void square(float x, float& y) {
      assert(x != -1);
      if (x == -2) std::abort();
      if (x == -4) die("four");
      y = checked(x);
    }"""
    run_python(f"""
    from support import fails
    op = js.native({source!r}, "square(x: f32) -> f32", derive="enzyme", sources=[{str(path)!r}])
    for slope in (jax.jacfwd(op.square), jax.jit(jax.grad(op.square))):
        for x, text in [(-1.0, "x != -1"), (-2.0, "abort"), (-3.0, "exit.3"), (-4.0, "exit.4")]:
            fails(slope, x, match=text)
        assert slope(3.0) == 6
    """)


def test_a_derivative_keeps_an_assert_that_only_its_sources_have(tmp_path):
    (path := tmp_path / "square.c").write_text(
        "#include <assert.h>\nfloat square(float x) { assert(x > 0); return x * x; }"
    )
    source = 'extern "C" float square(float);\nfloat f(float x) { return square(x); }'
    run_python(f"""
    from support import fails
    op = js.native({source!r}, "f(x: f32) -> f32", derive="enzyme", sources=[{str(path)!r}]).f
    fails(jax.jit(jax.grad(op)), -1.0, match="x > 0")
    """)


def test_a_later_standard_of_cxx():
    source = "double cube(double x) { return x * x * x; }"
    lib = js.native(source, "cube(x: f64) -> f64", derive="enzyme", flags=["-std=c++20"])
    assert jax.grad(lib.cube)(2.0) == 12


def test_a_derivative_may_call_exit_through_a_pointer():
    source = """#include <cstdlib>
    struct Options { void (*on_error)(int) = exit; };
    float power(const Options& options, float x, int n) {
      if (x < 0) options.on_error(2);
      return n < 2 ? x : power(options, x, n / 2) * power(options, x, n - n / 2);
    }
    void f(float x, int32_t n, float& y) { y = power(Options(), x, n); }"""
    run_python(f"""
    from support import fails
    slope = jax.jacfwd(js.native({source!r}, "f(x: f32, n: i32) -> f32", derive="enzyme").f)
    fails(slope, -1.0, 3, match="exit.2. was called")
    assert slope(2.0, 3) == 12
    """)


def test_a_throw_from_a_noexcept_helper_is_an_error():
    run_python('''
    from support import fails
    source = """
    void helper(float x) noexcept { if (x < 0) throw js::Error("%s", "negative"); }
    void square(float x, float& y) { helper(x); y = x * x; }"""
    op = js.native(source, "square(x: f32) -> f32", derive="enzyme").square
    slopes = jax.vmap(jax.grad(op))
    fails(slopes, jnp.array([1.0, -1.0]), match="negative|its text is lost")
    assert slopes(jnp.array([1.0, 3.0])).tolist() == [2, 6]
    ''')
