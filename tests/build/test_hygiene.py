"""Neither a macro nor a comment of the user's changes what the glue means."""

import re
import shutil

import jax.numpy as jnp
import pytest
from support import require

import jaxsplice as js
from jaxsplice._build import text
from jaxsplice._build.compile.headers import INCLUDE
from jaxsplice._build.cuda.scan import scan
from jaxsplice._build.source import Source

TWICE, SIGNATURE = "void f(float x, float& y) { y = 2 * x; }\n", "f(x: f32) -> f32"
INTEGER = "void f(int32_t x, int32_t& y) { y = 2 * x; }\n"
NO_ASSERT = "#define static_assert(...)\n"


@pytest.mark.parametrize(
    ("source", "signature", "flags"),
    [
        ("#define float double\n" + TWICE, SIGNATURE, ""),
        (NO_ASSERT + "#define float double\n" + TWICE, SIGNATURE, ""),
        (TWICE, SIGNATURE, "-Dfloat=double"),
        (TWICE, SIGNATURE, "-Wp,-Dfloat=double"),
        (INTEGER, "f(x: i32) -> i32", "-Dint32_t=int64_t"),
        ("#define In Out\nvoid f(js::In<float, 1>) {}", "f(x: f32[n])", ""),
        ("#define f16 bf16\nvoid f(js::f16) {}", "f(x: f16)", ""),
        ("#define double float\nvoid f(double) {}", "f(*, k: float)", ""),
    ],
)
def test_a_macro_that_changes_a_type_is_a_mismatch(compiler, source, signature, flags):
    with pytest.raises(js.BuildError, match="does not match the signature"):
        js.native(source, signature, flags=flags)


def test_a_macro_does_not_retype_the_prototypes(tmp_path):
    (tmp_path / "f.cc").write_text(TWICE)
    with pytest.raises(js.BuildError, match=r"(?s)undefined symbol.*f\(float, float&\)"):
        js.native(None, SIGNATURE, sources=[tmp_path / "f.cc"], flags="-Dfloat=double")


WHOLE = """
void f(float x, js::In<int32_t, 1> v, int64_t k, float& y) { y = x * k + v(1); }
struct Box { int64_t n; void peek(float x, float& y) const { y = x + n; } };
"""


def check_whole(source, flags=()):
    signatures = "f(x: f32, v: i32[2], *, k: int) -> f32", "Box.peek(x: f32) -> f32"
    lib = js.native(source, *signatures, "class Box(n: int)", flags=flags)
    assert lib.f(jnp.arange(3.0), jnp.array([7, 1]), k=2).tolist() == [1, 3, 5]
    assert lib.Box(n=4).peek(1.0) == 5


def test_every_word_of_ours_may_be_a_macro(compiler):
    code = text.code("".join(path.read_text() for path in INCLUDE.glob("jaxsplice/*.h")))
    words = set(re.findall(r"\b(?:[A-Za-z]\w*|__attribute__)", code)) - {"defined", "f"}
    words |= {"js_free_0", "js_kernel_0", "js_kernel_0_t", "js_owner_0"}
    check_whole(WHOLE + "".join(f"#undef {word}\n#define {word} @\n" for word in sorted(words)))


def test_flags_may_define_our_words(compiler):
    words = "count data step value Value Array run call matches Function context rank detail"
    check_whole(WHOLE, [*(f"-D{word}=1" for word in words.split()), "-fshort-enums"])


@pytest.mark.parametrize(
    "ending",
    [
        "#pragma pack(push, 1)\n#pragma GCC visibility push(hidden)\n// the end \\",
        "#define LAST \\",
        """
        namespace mine {
        using int32_t = long; using int64_t = char; struct JsCall;
        namespace js {} namespace std {}
        }
        template <class... Types> int run(const JsCall&) { return 0; }
        using namespace mine;
        """,
    ],
)
def test_what_is_in_force_at_the_end_does_not_matter(compiler, ending):
    check_whole(WHOLE + ending)


@pytest.mark.parametrize(
    "ending", ["namespace open {", 'extern "C" {', "template <class T>", "static", "/*", "#if 0"]
)
def test_what_is_left_open_is_an_error(ending):
    with pytest.raises(js.BuildError, match=r"does not end cleanly|unterminated"):
        js.native(TWICE + ending, SIGNATURE)


def test_a_macro_may_rename_the_users_own(compiler, tmp_path):
    source = """
    #define call call_v2
    #define Value Cell
    #define type kind
    void call(float x, float& y) { y = 2 * x; }
    void run(float x, float& y) { y = 3 * x; }
    struct Value { void type(float& y) const { y = 4; } };
    """
    signatures = "call(x: f32) -> f32", "run(x: f32) -> f32", "class Value()", "Value.type() -> f32"
    lib = js.native(source, *signatures, flags="-Drun=run_v2")
    assert (lib.call(1.0), lib.run(1.0), lib.Value().type()) == (2, 3, 4)
    (tmp_path / "f.cc").write_text(TWICE)
    assert js.native(None, SIGNATURE, sources=[tmp_path / "f.cc"], flags="-Df=g").f(1.0) == 2


def test_the_standard_exceptions_come_however_they_are_named(compiler, tmp_path):
    (tmp_path / "mine.h").write_text("struct Mine : std::range_error { Mine(); };")
    for start in [
        '#include "mine.h"\n',
        'using namespace std; void g() { throw domain_error("no"); }',
        "using namespace std; struct range_error {}; range_error e; // std::range_error\n",
    ]:
        assert js.native(start + TWICE, SIGNATURE, include_dirs=[tmp_path]).f(1.0) == 2


def test_a_plain_kernel_takes_one_run_of_the_compiler(cache, processes):
    js.native(TWICE, SIGNATURE)
    js.native(TWICE + 'void g() { throw std::domain_error("no"); }', SIGNATURE)
    assert len(processes) == 2


def test_comments_decide_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "f.h").write_text(TWICE)
    (tmp_path / "f.cc").write_text(TWICE)
    assert js.native("// all is in f.cc", SIGNATURE, sources=["f.cc"]).f(1.0) == 2
    assert js.native('/* ours */ #include /* it */ "f.h"', SIGNATURE).f(1.0) == 2
    assert js.native('#define OURS "f.h"\n#include OURS', SIGNATURE).f(1.0) == 2
    assert Source('/*\n#include "f.h"\n*/').folder is None
    lib = js.native(TWICE + "// no JS_KERNEL", SIGNATURE)
    assert not type(lib)._code_of(lib).device


def test_nor_do_they_choose_the_gpu(tmp_path):
    (tmp_path / "old.h").write_text("JS_KERNEL void f(float);")
    for start in [
        'auto s = R"(\nJS_KERNEL void f(float);\n)";',
        "int n = 1'0; /* ' */ // \\\nJS_KERNEL void f(float);\n",
        "#if 0\nJS_KERNEL void f(float);\n#endif\n",
        '/*\n#include "old.h"\n*/',
    ]:
        assert not scan(Source(start + TWICE), [tmp_path]).marks("f", "JS_KERNEL")


def test_nor_do_they_order_fortran_modules(tmp_path):
    require(shutil.which("gfortran"), "gfortran")
    (tmp_path / "a.f90").write_text("module a ! the base; use b for more\nend module\n")
    (tmp_path / "b.f90").write_text("module b\nuse a\nend module\n")
    assert js.native(TWICE, SIGNATURE, sources=sorted(tmp_path.glob("*.f90"))).f(1.0) == 2
