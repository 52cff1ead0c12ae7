"""A function that has its signature's names in another order is warned of, and no other."""

import functools
import math
import shutil
import warnings

import jax
import numpy as np
import pytest
from support import require

import jaxsplice as js
from jaxsplice._build.compile.parameter_order import warn_if_swapped
from jaxsplice._build.declarations import declare

FUNCTION = ["f(a: T, b: T) -> T"]
METHOD = ["class Box()", "Box.f(a: f32, b: f32) -> f32"]
RIGHT, WRONG = "void f(float a, float b, float& y)", "void f(float b, float a, float& y)"
CALLS_RIGHT, CALLS_WRONG = (
    f"{x.replace(' f(', ' operator()(')} const {{}}" for x in (RIGHT, WRONG)
)
WARNING = r"f: .*parameters \(b, a\), but the signature has \(a, b\)"

SWAPPED = [
    (FUNCTION, f"{WRONG} {{}}"),
    (FUNCTION, "template <class T = float>\nJS_KERNEL void f(const T& b, T const a, T& y) {}"),
    (
        FUNCTION,
        "void f(js::Context& c, js::In<float, 0> b, js::In<float,0>a, js::Out<float, 0>) {}",
    ),
    (
        FUNCTION,
        f"// {RIGHT};\nvoid f(float b /* a */, float a, // b\n float&, int k = g(1, 2)) {{}}",
    ),
    (FUNCTION, f"{RIGHT};\n{WRONG} {{}}"),
    (FUNCTION, f"{RIGHT} {{}} void f(double b, double a, double& y) {{}}"),
    (FUNCTION, f'namespace {{ extern "C" {{ __attribute__((hot)) {WRONG} noexcept {{}} }} }}'),
    (FUNCTION, f"namespace n {{ {WRONG} {{}} }} using n::f;"),
    (FUNCTION, f"namespace m::n {{ {WRONG} {{}} }} using namespace m::n;"),
    (FUNCTION, f"#ifndef GUARD\n#define GUARD\n{WRONG} {{}}\n#endif"),
    (FUNCTION, f"#if 0\n{RIGHT} {{}}\n#else\n{WRONG} {{}}\n#endif"),
    (FUNCTION, f"{WRONG} {{}} void g(float a, float b, float& y) {{ f(a, b, y); }}"),
    (FUNCTION, "constexpr auto f = [](auto b, auto a, auto& y) -> void {};"),
    (FUNCTION, "template <class T> requires (sizeof(T) == 4) void f(T b, T a, T& y) {}"),
    (FUNCTION, "template <class T, If<(sizeof(T) > 2), int> = 0> void f(T b, T a, T& y) {}"),
    (FUNCTION, f'DECLARE(other)\n_Pragma("omp declare simd")\n{WRONG} {{}}'),
    (FUNCTION, "API(void) f(float b, float a, float& y) {}"),
    (FUNCTION, f"struct F {{ {CALLS_WRONG} }}; struct G {{ {CALLS_RIGHT} }}; constexpr F f{{}};"),
    (FUNCTION, f"struct {{ {CALLS_RIGHT} }} g; struct {{ {CALLS_WRONG} }} const f;"),
    (FUNCTION, f"template <int N> struct F {{ {CALLS_WRONG} }}; auto f = F<2>();"),
    (FUNCTION, f"namespace n {{ struct B {{ {CALLS_WRONG} }}; }} struct F : n::B {{}} f;"),
    (FUNCTION, "template <class T> void g(T b, T a, T& y) {} constexpr auto f = &g<float>;"),
    (FUNCTION, "#define KERNEL(name) void name(float b, float a, float& y)\nKERNEL(f) {}"),
    (FUNCTION, "#define IN(x) float x\n#define BOTH IN(b), IN(a)\nvoid f(BOTH, float& y) {}"),
    (FUNCTION, "#define K(n, ...) void n(__VA_ARGS__, float& y) {}\nK(f, float b, float a)"),
    (FUNCTION, "#ifndef H\n#define H\n#define f g\nvoid g(float b, float a, float& y);\n#endif"),
    (["x_f(a: f32, b: f32)"], "#define K(n) void x_ ## n(float b, float a) { log(#n); }\nK(f)"),
    (["f(x: T) -> R(a=T, b=T)"], "void f(js::Context&, float x, float& b, float& a) {}"),
    (["f(a: T, *, k: int) -> R(a=T, b=T)"], "void f(float x, int64_t k, float& b, float& a) {}"),
    (["f(y: T) -> R(a=T, y=y, b=T)"], "void f(float& y, float& b, float& a) {}"),
    (["f(a: f32, *, b: float)"], "void f(float b, double a) {}"),
    (METHOD, f"class Box final {{ public: {WRONG} const {{}} }}; struct B {{ {RIGHT}; }};"),
    (METHOD, f"struct Box {{ {RIGHT}; }}; void Box::f(float b, float a, float& y) {{}}"),
    (METHOD, f"struct Box {{ {RIGHT}; }}; void f(Box& s, float b, float a, float& y) {{}}"),
    (METHOD, f"struct Base {{ {WRONG} {{}} }}; struct Box : Base {{}};"),
    (METHOD, f"template <class T> struct Any {{ {WRONG} {{}} }}; using Box = Any<int>;"),
    (["class f(a: int, b: int)"], "struct f { explicit f(int b, int a) : n(a) {} int n; };"),
]
FINE = [
    (["f(b: T, a: T) -> R(a=T, b=T)"], "void f(float b, float x, float& a, float& y) {}"),
    (["f(a: T, b: T) -> R(a=T, b=T)"], "void f(float x, float b, float& a, float& y) {}"),
    (["f(b: T) -> R(a=T, b=b)"], "void f(float& b, float& a) {}"),
    (FUNCTION, f"{RIGHT} {{}} // {WRONG} {{}}"),
    (FUNCTION, f'{RIGHT} {{}} auto s = R"(\n{WRONG} {{}})";'),
    (FUNCTION, "void f(float x, float a, float& y) {}"),
    (FUNCTION, "void f(float b, float x, float& a) {}"),
    (FUNCTION, f"{WRONG};\n{RIGHT} {{}}"),
    (FUNCTION, f"{RIGHT} {{}} void g(float a, float b, float& y) {{ f(b, a, y); }}"),
    (FUNCTION, f"namespace n {{ {WRONG} {{}} }} {RIGHT} {{ n::f(b, a, y); }}"),
    (FUNCTION, f"struct S {{ {WRONG} {{}} }}; {RIGHT} {{}}"),
    (FUNCTION, f"float f(float b, float a) {{}} void f(Vec b, Vec a, Vec& y) {{}} {RIGHT} {{}}"),
    (FUNCTION, f"#ifdef OLD\n{WRONG} {{}}\n#else\n{RIGHT} {{}}\n#endif"),
    (FUNCTION, f"{WRONG} {{}}\n#define f g\n"),
    (FUNCTION, f"struct F {{ {CALLS_RIGHT} }} f; struct G {{ {CALLS_WRONG} }} g;"),
    (FUNCTION, f"struct G {{ {CALLS_WRONG} }}; {RIGHT} {{ G f; }}"),
    (FUNCTION, f"#define a b\n#define b a\n{RIGHT} {{}}"),
    (FUNCTION, "#define K(p, q) void f(float q, float p, float& y) {}\nK(b, a)"),
    (FUNCTION, "#ifndef P\n#define P float b, float a\n#endif\nvoid f(P, float& y) {}"),
    (FUNCTION, f"{RIGHT} {{}} void g(float b, float a, float& y);\n#if OLD\n#define f g\n#endif"),
    (FUNCTION, f"{RIGHT}; auto g(float b) noexcept(true) -> decltype(f(T b, T a, T y));"),
    (FUNCTION, f"{RIGHT} {{ auto f = [](float b, float a, float& y) {{}}; }}"),
    (METHOD, f"struct Box {{ {WRONG}; }}; void f(Box& s, float a, float b, float& y) {{}}"),
    (
        METHOD,
        f"{WRONG} {{}} namespace n {{ struct Box {{ {WRONG}; }}; }} struct Box {{ {RIGHT}; }};",
    ),
]


@pytest.mark.parametrize(("signatures", "source"), SWAPPED)
def test_swapped(signatures, source):
    with pytest.warns(RuntimeWarning, match=WARNING):
        warn_if_swapped(declare(signatures, None), source, [])


@pytest.mark.parametrize(("signatures", "source"), FINE)
def test_fine(signatures, source):
    with warnings.catch_warnings(action="error"):
        warn_if_swapped(declare(signatures, None), source, [])


def test_in_any_file_and_from_the_cache(tmp_path, processes):
    for name in ("f.h", "f.cc"):
        (tmp_path / name).write_text(f"{WRONG} {{ y = a / b; }}")
    (tmp_path / "k.h").write_text("#define KERNEL(name) void name(float b, float a, float& y)")
    for source, options in [
        ("#include <k.h>\nKERNEL(f) { y = a / b; }", {"include_dirs": [tmp_path]}),
        (f"struct {{ {CALLS_WRONG} }} f;", {}),
        (f"{WRONG} {{ y = a / b; }}", {}),
        ("#include <f.h>", {"include_dirs": [tmp_path]}),
        (None, {"sources": [tmp_path / "f.cc"]}),
    ]:
        for _ in range(2):
            processes.clear()
            with pytest.warns(RuntimeWarning, match=WARNING) as warned:
                js.native(source, "f(a: f32, b: f32) -> f32", **options)
            assert [each.filename for each in warned] == [__file__]
        assert not processes


def test_in_a_launcher(monkeypatch):
    monkeypatch.setattr("jaxsplice._build.cuda.code.can_build", lambda: False)
    launcher = "void f(js::Context&, js::In<float, 0> b, js::In<float, 0> a, js::Out<float, 0>) {}"
    with pytest.warns(RuntimeWarning, match=WARNING):
        js.native(f"{RIGHT} {{ y = a / b; }}", "f(a: f32, b: f32) -> f32", cuda=launcher)


BARE = 'extern "C" void f(float, float, float&);'
FORTRAN_SWAPPED = [
    ("f", BARE, "f.f90", "subroutine f(b, a, y) bind(c)"),
    ("f", BARE, "f.F90", "pure SUBROUTINE other(B, & ! why\n\n & A, Y) &\n BIND(C, NAME='f')"),
    (
        "f",
        'extern "C" float f(float, float);',
        "f.f90",
        "real(4) function f(b, a) result(y) bind(c)",
    ),
    ("f", f'extern "C" {RIGHT};', "f.f90", "subroutine f(b, a, y) bind(c)"),
    ("f", f'extern "C" {WRONG};', "f.f90", "subroutine f(b, a, y) bind(c)"),
    ("f_", BARE.replace("f(", "f_("), "f.f", "      SUBROUTINE F(B,\nC     WHY\n     $  A, Y)"),
]
FORTRAN_FINE = [
    (BARE, "subroutine f(a, b, y) bind(c)"),
    (BARE, "subroutine f(p, q, y) bind(c)"),
    (BARE, "! subroutine f(b, a, y) bind(c)"),
    (BARE, "print *, 'subroutine f(b, a, y) bind(c)'"),
    (BARE, "subroutine f(b, a, y) bind(c, name='g')"),
    (BARE, "#if X\nsubroutine f(b, a, y) bind(c)\n#else\nsubroutine f(a, b, y) bind(c)\n#endif"),
    (f"{RIGHT} {{ f_(&b, &a, &y); }}", "subroutine f(b, a, y)"),
    (
        f'extern "C" void f(float*, float*, float*); {RIGHT} {{ f(&b, &a, &y); }}',
        "subroutine f(b, a, y) bind(c)",
    ),
]


@pytest.mark.parametrize(("name", "source", "file", "heading"), FORTRAN_SWAPPED)
def test_swapped_in_fortran(tmp_path, name, source, file, heading):
    (tmp_path / file).write_text(heading)
    declared = declare([f"{name}(a: f32, b: f32) -> f32"], None)
    with pytest.warns(RuntimeWarning, match=WARNING.replace("f:", f"{name}:")) as warned:
        warn_if_swapped(declared, source, [tmp_path / file])
    assert len(warned) == 1


@pytest.mark.parametrize(("source", "heading"), FORTRAN_FINE)
def test_fine_in_fortran(tmp_path, source, heading):
    (tmp_path / "f.F90").write_text(heading)
    with warnings.catch_warnings(action="error"):
        warn_if_swapped(declare(["f(a: f32, b: f32) -> f32"], None), source, [tmp_path / "f.F90"])


def test_in_a_fortran_source(tmp_path):
    require(shutil.which("gfortran"), "gfortran")
    path = tmp_path / "f.f90"
    path.write_text("subroutine f(b, a, y) bind(c)\n real, value :: a, b\n y = a / b\nend\n")
    with pytest.warns(RuntimeWarning, match=WARNING) as warned:
        lib = js.native(BARE, "f(a: f32, b: f32) -> f32", sources=[path])
    assert [each.filename for each in warned] == [__file__]
    assert lib.f(a=1.0, b=2.0) == 2


def wrong(b, a, out=None): ...


def passing_on(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


class Wrong:
    def __call__(self, b, a): ...


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (wrong, {}),
        (wrong, {"out": True}),
        (lambda b, a, /, *, out, stream: None, {"dlpack": True}),
        (passing_on(wrong), {}),
        (jax.jit(wrong), {"calls_jax": True}),
        (functools.partial(lambda first, b, a: None, 1), {}),
        (Wrong(), {}),
        (Wrong().__call__, {}),
    ],
)
def test_swapped_in_python(function, options):
    with pytest.warns(RuntimeWarning, match=WARNING) as warned:
        js.host("f(a: f32, b: f32) -> f32", **options)(function)
    assert [each.filename for each in warned] == [__file__]


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, d, c: None,  # Statics go by name.
        lambda b, other, **statics: None,
        lambda *args, **statics: None,
        functools.wraps(wrong)(lambda a, b, **statics: wrong(b, a)),
        max,
        math.hypot,
        np.add,
    ],
)
def test_fine_in_python(function):
    with warnings.catch_warnings(action="error"):
        js.host("f(a: f32, b: f32, *, c: int, d: int) -> f32")(function)


def test_in_a_python_class():
    class Box:
        def __init__(self, d, c): ...

        @js.method("(a: f32, b: f32) -> f32")
        @passing_on
        def f(self, b, a): ...

        @js.method("(a: f32, b: f32) -> f32")
        def g(self, a, b): ...

    with pytest.warns(RuntimeWarning, match=WARNING) as warned:
        js.resource(Box)
    assert [each.filename for each in warned] == [__file__]
    with pytest.warns(RuntimeWarning, match=rf"{WARNING}|constructor .*\(d, c\), but") as warned:
        js.value("(c: f32, d: f32)")(Box)
    assert [each.filename for each in warned] == [__file__] * 2


def test_python_callables_that_hide_their_parameters():
    class Proxy:
        def __call__(self, *arguments):
            return arguments[0]

        @property
        def __signature__(self):
            raise RuntimeError("not connected")

    host = js.host("(a: f32, b: f32) -> f32")
    assert host(Proxy())(1.0, 2.0) == 1
    with pytest.warns(RuntimeWarning, match=r"names its parameters \(b, a\)"):
        host(np.vectorize(lambda b, a: a - b))
