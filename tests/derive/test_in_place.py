"""Enzyme's reverse pass of loops that overwrite their values, against finite differences."""

import jax
import numpy as np
import pytest
from support import require, run_python
from twins import assert_close

import jaxsplice as js
from jaxsplice._build.enzyme import wheels

X = np.array([0.513, 1.471, 2.237, 0.709, 0.331, 1.153])  # Irregular, so no maximum has a tie.
DIRECTION = np.array([0.3, -1, 0.5, 0.2, 0.9, -0.4])
SIGNATURE = "f(x: f64[n], steps: i32) -> f64"

# Each way to get the arrays `a` and `b`, and what ends them.
ARRAYS = {
    "vectors": ("std::vector<double> A(n), B(n); double *a = A.data(), *b = B.data();", ""),
    "stack": ("double A[16], B[16], *a = A, *b = B;", ""),
    "new": (
        "double *A = new double[n], *B = new double[n], *a = A, *b = B;",
        "delete[] A; delete[] B;",
    ),
    "halves": ("std::vector<double> A(2 * n); double *a = A.data(), *b = a + n;", ""),
    "rows": ("double A[2][8], *a = A[0], *b = A[1];", ""),
}
UP, DOWN = "for (int i = 1; i < n - 1; ++i)", "for (int i = n - 2; i > 0; --i)"
STEPS = "for (int k = 0; k < steps; ++k)"


def kernel(arrays, body, repeated=False):
    """If `repeated`, the arrays are made anew in each pass of a loop."""
    start, end = ARRAYS[arrays]
    return f"""#include <cmath>
    #include <cstring>
    #include <vector>
    void f(js::In<double, 1> x, int32_t steps, double& y) {{
      const int64_t n = x.size();
      y = 0;
      {"for (int j = 0; j < steps; ++j)" if repeated else "const int j = 0;"} {{
        {start}
        for (int i = 0; i < n; ++i) a[i] = x[i], b[i] = x[n - 1 - i] / 2;
        a[1] += j;
        {body}
        for (int i = 0; i < n; ++i) y += a[i] * b[i] + a[i];
        {end}
      }}
    }}"""


KERNELS = {
    "recurrence": kernel("vectors", f"{STEPS} {UP} a[i] = std::tanh(a[i] * a[i - 1]);"),
    "heat": kernel("new", f"{STEPS} {UP} a[i] += x[0] * (a[i - 1] - 2 * a[i] + a[i + 1]);"),
    "two sweeps": kernel(
        "vectors", f"{UP} a[i] -= x[i] * a[i - 1]; {DOWN} a[i] -= x[i] * a[i + 1];"
    ),
    "arrays that take turns": kernel(
        "stack",
        f"""{STEPS} {{
          double *from = k % 2 ? a : b, *to = k % 2 ? b : a;
          {UP} to[i] = std::tanh(from[i] * from[n - 1 - i]);
        }}""",
    ),
    "a fixed element": kernel(
        "halves",
        f"""{STEPS} {{
          {DOWN} y += a[0] * b[0];
          for (int i = 0; i < n; ++i) b[i] = a[i];
        }}""",
    ),
    "arrays made in a loop": kernel(
        "halves",
        f"{STEPS} for (size_t i = 1; i < n - 1; ++i) a[n - 1 - i] += x[i] * a[i + 1];",
        repeated=True,
    ),
    "a running maximum": kernel(
        "stack", f"double top = x[0]; {UP} top = x[i] > top ? x[i] : top, y += top * top;"
    ),
    "a running fmax": kernel(
        "stack", f"double top = x[0]; {UP} top = std::fmax(top, x[i] * x[i]), y += top;"
    ),
    "a value that is held": kernel(
        "stack",
        f"""double held = x[0];
        {UP} {{ if (std::fabs(x[i] - held) > 0.9) held = std::exp(0.3 * x[i]); y += held; }}""",
    ),
    "a sawtooth": kernel(
        "stack", f"double p = x[0]; {UP} p = x[i] > 2 ? x[i] : p + 1, y += p * p;"
    ),
    "a value that is reset": kernel(
        "stack", f"double p = x[0]; {UP} p = x[i] > 2 ? 0 : p, y += p * p * x[i];"
    ),
    "a running quotient": kernel("stack", f"double p = x[0]; {UP} p /= x[i], y += p;"),
    "a value that each pass of a loop reads again": kernel(
        "halves",
        f"""double top = x[0] / 3;
        {STEPS} for (int i = 1 + k % 2; i < n - 1; ++i) {{
          a[i] += 0.2 * x[i] * a[i - 1];
          if (x[i] > 0.6) top = a[0] > top ? a[0] : top, b[i] += 0.1 * top;
        }}""",
        repeated=True,
    ),
    "a quotient that an inner loop tries again": kernel(
        "stack",
        f"""double p = x[0];
        {UP} {{ double d = x[i], q; do q = p / (d *= 2); while (q > 0.2 * p); p = q; }}
        y = 100 * p;""",
    ),
    "a quotient of divisors whose product overflows": kernel(
        "stack", f"double p = x[0] * 1e200; {UP} p /= x[i] * 1e80; y = p * 1e120;"
    ),
    "a row that memset clears": kernel(
        "stack",
        f"""double rows[8][8];
        {STEPS} {{
          std::memset(rows[k], 0, sizeof rows[k]);
          for (int i = 0; i < n; ++i) rows[k][i] += x[i] * x[k];
          for (int i = 0; i < n; ++i) y += rows[k][i] * rows[k][n - 1 - i];
        }}""",
    ),
}
TO_SECOND_ORDER = "recurrence", "a running fmax", "a sawtooth", "a value that is reset"


@pytest.fixture(autouse=True)
def _installed():
    require(wheels.folder().is_dir(), "Enzyme")


def slope(function, direction):
    return (function(X + 1e-6 * direction) - function(X - 1e-6 * direction)) / 2e-6


def check(source, *, second_order):
    op = js.native(source, SIGNATURE, derive="enzyme").f

    def value(x):
        return op(x, 3)

    def along(x):
        return jax.jvp(value, (x,), (DIRECTION,))[1]

    gradient = jax.grad(value)
    assert_close(gradient(X), np.array([slope(value, each) for each in np.eye(len(X))]), 1e-6)
    if second_order:
        expected = slope(gradient, DIRECTION)
        assert_close(jax.grad(lambda x: gradient(x) @ DIRECTION)(X), expected, 1e-6)
        assert_close(jax.grad(along)(X), expected, 1e-6)


@pytest.mark.parametrize("name", KERNELS)
def test_gradients(name):
    check(KERNELS[name], second_order=name in TO_SECOND_ORDER)


def test_a_running_choice_of_two_floats_that_are_copied_as_an_integer():
    source = """#include <vector>
    struct Pair { float a, b; };
    void f(js::In<float, 1> x, float& y) {
      const int64_t n = x.size();
      std::vector<Pair> all(n), chosen(n);
      for (int64_t i = 0; i < n; ++i) all[i] = {x[i], 2 * x[i]};
      Pair held = all[0];
      for (int64_t i = 0; i < n; ++i) {
        Pair next = all[i];
        if (x[i] > 1) held = next;
        chosen[i] = held;
      }
      y = 0;
      for (int64_t i = 0; i < n; ++i) y += chosen[i].a * chosen[i].b;
    }"""
    op = js.native(source, "f(x: f32[n]) -> f32", derive="enzyme").f
    assert jax.grad(op)(np.float32([0.5, 1.5, 0.75, 2.5])).tolist() == [2, 12, 0, 10]


def test_a_running_quotient_that_a_helper_adds_to_its_argument():
    source = f"""#include <cmath>
    [[gnu::noinline]] int add(double p, int k, double& y) {{ return y += std::sin(p), k < 0; }}
    void f(js::In<double, 1> x, int32_t steps, double& y) {{
      const int64_t n = x.size();
      double p = x[0];
      y = 0;
      {UP} if (add(p /= x[i], steps, y)) throw 1;
    }}"""
    check(source, second_order=False)


def test_a_small_struct_that_is_passed_by_value_is_refused_until_its_members_are():
    source = """#include <vector>
    struct Best { float value; int place; };
    double use(%s, int k) { return k <= 0 ? %s : use(%s, k - 1) / 2 + use(%s, k - 2) / 2; }
    void f(js::In<double, 1> x, int32_t steps, double& y) {
      const int n = x.size();
      std::vector<Best> all(n);
      for (int i = 0; i < n; ++i) all[i] = {float(x[i]), i};
      Best b = all[0];
      y = 0;
      for (int i = 0; i < n; ++i) {
        Best next = all[i];
        if (x[i] > 1) b = next;
        y += use(%s, steps);
      }
    }"""
    whole = "Best b", "b.value * b.value + b.place", "b", "b", "b"
    members = "float v, int p", "v * v + p", "v, p", "v, p", "b.value, b.place"
    x = np.array([0.5, 1.5, 0.75, 2.5])
    op = js.native(source % whole, SIGNATURE, derive="enzyme").f
    with pytest.raises(js.BuildError, match="Pass its members one by one, or use forward mode"):
        jax.grad(op)(x, 3)
    assert jax.jacfwd(op)(x, 3).tolist() == [1, 6, 0, 5]
    op = js.native(source % members, SIGNATURE, derive="enzyme").f
    assert jax.grad(op)(x, 3).tolist() == [1, 6, 0, 5]


def test_a_loop_that_switches_on_a_state():
    source = kernel(
        "stack",
        """y = x[0];
        for (int i = 1, state = steps % 3; i < n; ++i) {
          if (state == 0) y = std::cos(y) + x[i], state = 1;
          else if (state == 1) y = std::sin(y) * x[i], state = 2;
          else y = y * x[i] + 1, state = 0;
        }""",
    )
    run_python(f"""
    jax.config.update("jax_enable_x64", True)
    op, x = js.native({source!r}, {SIGNATURE!r}, derive="enzyme").f, np.array({X.tolist()})
    slopes = [(op(x + step, 3) - op(x - step, 3)) / 2e-6 for step in 1e-6 * np.eye(len(x))]
    np.testing.assert_allclose(jax.grad(op)(x, 3), slopes, rtol=1e-6)
    """)


def test_a_loop_that_is_entered_in_the_middle_is_refused_until_it_is_entered_at_its_top():
    source = """void f(js::In<double, 1> x, int32_t steps, double& y) {
      int64_t i = 0;
      y = 0;
      %s y += x[i];
      middle: y += x[i] * x[i];
      if (++i < x.size()) goto top;
    }"""
    x = np.array([0.5, 1.5, 0.75, 2.5])
    op = js.native(source % "if (steps > 2) goto middle; top:", SIGNATURE, derive="enzyme").f
    with pytest.raises(js.BuildError, match="Enter the loop at its top, or use forward mode"):
        jax.grad(op)(x, 3)
    assert jax.jacfwd(op)(x, 3).tolist() == [1, 4, 2.5, 6]
    op = js.native(source % "top: if (i > 0 || steps <= 2)", SIGNATURE, derive="enzyme").f
    assert jax.grad(op)(x, 3).tolist() == [1, 4, 2.5, 6]


def test_an_array_on_the_stack_may_be_kept_whole():
    source = f"""#include <cstring>
    void f(js::In<double, 1> x, int32_t steps, double& y) {{
      double v[64];
      y = 0;
      {STEPS} {{
        std::memset(v, 0, sizeof v);
        v[k] = x[k];
        v[steps] = x[0];
        for (int64_t i = 0; i < x.size(); ++i) y += v[i] * v[i];
      }}
    }}"""
    run_python(f"""
    jax.config.update("jax_enable_x64", True)
    op = js.native({source!r}, {SIGNATURE!r}, derive="enzyme").f
    assert jax.grad(op)(np.arange(1.0, 6.0), 3).tolist() == [8, 4, 6, 0, 0]
    """)


def random_kernel(seed):
    rng = np.random.default_rng(seed)

    def any_of(*choices):
        return choices[rng.integers(len(choices))]

    def statement():
        indices = "i", "i", "i - 1", "i + 1", "n - 1 - i", "0", "k % n"
        p, q, r, s = (f"{any_of('a', 'a', 'b')}[{any_of(*indices)}]" for _ in range(4))
        return any_of("", "", "", "if (x[i] > 0.6) ") + any_of(
            f"{p} = std::tanh({q} * {r}) + 0.3 * {s};",
            f"{p} += 0.2 * x[i] * {q};",
            f"{p} /= 1 + {q} * {q};",
            f"y += {p} * {q};",
            f"top = {p} > top ? {p} : top, {q} += 0.1 * top;",
            f"top = std::fmax(top, {p} * x[i]), y += top;",
            f"top = std::fabs({p} - top) > 0.37 ? std::exp(-{q} * {q}) : top, y += top;",
            f"std::swap({p}, {q});",
        )

    def sweep():
        head = any_of(UP, DOWN, UP.replace("++i", "i += 2"), UP.replace("= 1", "= 1 + k % 2"))
        head = head.replace("int", any_of("int", "int64_t", "size_t"))
        return f"{head} {{ {' '.join(statement() for _ in range(any_of(1, 1, 2)))} }}"

    sweeps = "\n".join(sweep() for _ in range(any_of(1, 2, 2, 3)))
    last = any_of("", "", "std::swap(a, b);", f"{UP} b[i] = a[i];", f"{UP} b[i] = 0;")
    steps = any_of(STEPS, STEPS, STEPS, "const int k = 1;")
    body = f"double top = x[0] / 3; {steps} {{ {sweeps} {last} }}"
    return kernel(any_of(*ARRAYS), body, repeated=any_of(False, False, True))


@pytest.mark.soak
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("part", range(4))
def test_random_loops_are_right_and_seldom_refused(part):
    refused = []
    for seed in range(100 * part, 100 * part + 100):
        try:
            check(random_kernel(seed), second_order=seed % 8 == 0)
        except js.BuildError:
            refused.append(seed)
    assert len(refused) <= 3, refused
