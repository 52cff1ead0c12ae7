"""The advice in an error works when it is followed.

Each case makes a mistake, finds the advice in the message, and does as it says. Where the advice is
code, that very text is run.
"""

import ast
import ctypes
import functools
import pathlib
import pickle
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import FAILURE, advice, require, run_python

import jaxsplice as js
from jaxsplice import embedding
from jaxsplice._os import system

TWICE, SIGNATURE = "void f(float x, float& y) { y = 2 * x; }\n", "f(x: f32) -> f32"
CALLS_C = 'extern "C" float g(float); void f(float x, float& y) { y = g(x); }'
IN_C = "float g(float x) { return 2 * x; }"


def keywords(code):
    return {
        k.arg: ast.literal_eval(k.value) for k in ast.parse(f"f({code})").body[0].value.keywords
    }


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# The source, its options, and a pattern whose group is the keywords that mend it.
KEYWORDS = {
    "openmp": (
        """#include <omp.h>
        void f(float, float& y) {
          #pragma omp parallel num_threads(TEAM)
          #pragma omp single
          y = omp_get_num_threads();
        }""",
        {"flags": ["-DTEAM=2"]},
        r"on with (flags=.*)",
    ),
    "a system library": (
        'extern "C" int __b64_ntop(const void*, size_t, char*, size_t);'
        "void f(float x, float& y) { char out[9]; y = __b64_ntop(&x, 4, out, 9) / 4; }",
        {},
        r"Link with (libraries=.*)",
    ),
    "a file's name for a library": (TWICE, {"libraries": ["libm"]}, r"write (libraries=.*\])"),
    "a flag for a library": (TWICE, {"libraries": ["-lm"]}, r"write (libraries=.*\])"),
}


@pytest.mark.parametrize(("source", "options", "pattern"), KEYWORDS.values(), ids=KEYWORDS)
def test_keywords_for_a_build(source, options, pattern, monkeypatch):
    monkeypatch.setenv("CXX", "g++")
    cure = keywords(advice(pattern, lambda: js.native(source, SIGNATURE, **options)))
    assert js.native(source, SIGNATURE, **options | cure).f(1.0) == 2


def test_limit_the_types(x64):
    source, signature = "void f(double x, double& y) { y = 2 * x; }", "f(x: T) -> T"
    cure = keywords(advice(r"as in (types=.*\})", lambda: js.native(source, signature)))
    assert js.native(source, signature, **cure).f(1.0) == 2


# The source, the advice, and the source once that is followed. `{}` stands for the advice's group.
EDITS = {
    "the expected declaration": ("void f(int);", r"expected: +(.*)", "{} {{ result = 2 * x; }}"),
    "a missing brace": (TWICE[:-2], "missing '}'", TWICE.replace("{", "{{").replace("}", "}}")),
    "a generic kernel": (
        "template <class A, class B> auto f(A x, B& y) { y = 2 * x; }",
        "write '(void)'",
        "template <class A, class B> {} f(A x, B& y) {{ y = 2 * x; }}",
    ),
}


@pytest.mark.parametrize(("source", "pattern", "mended"), EDITS.values(), ids=EDITS)
def test_edits_to_a_source(source, pattern, mended):
    cure = advice(pattern, lambda: js.native(source, SIGNATURE))
    assert js.native(mended.format(cure), SIGNATURE).f(1.0) == 2


def test_a_class():
    source, get = (
        "namespace theirs { struct Class { void get(float& y) { y = 2; } }; }",
        "B.get() -> f32",
    )
    declared = advice("add the signature '(.*?)'", lambda: js.native(source, get))
    alias = advice("or '(using .*;)'", lambda: js.native(source, get, declared))
    assert js.native(source + alias, get, declared).B().get() == 2


def test_files_in_the_wrong_place():
    pathlib.Path("inc").mkdir()
    pathlib.Path("inc/f.h").write_text(TWICE)
    path = advice("Pass (pathlib.*)", lambda: js.native("inc/f.h\n", SIGNATURE))
    assert js.native(eval(path), SIGNATURE).f(1.0) == 2
    for options in ({}, {"sources": ["inc/f.h"]}):
        advice("include_dirs=", lambda o=options: js.native("#include <f.h>", SIGNATURE, **o))
    assert js.native("#include <f.h>", SIGNATURE, include_dirs=["inc"]).f(1.0) == 2


def test_c_code(make_library, tmp_path):
    make_library(tmp_path / "own/libtwice.a", IN_C)
    pathlib.Path("g.c").write_text(IN_C)
    advice("its file to sources=", lambda: js.native(CALLS_C, SIGNATURE))
    assert js.native(CALLS_C, SIGNATURE, sources=["g.c"]).f(1.0) == 2
    advice("go in libraries=", lambda: js.native(CALLS_C, SIGNATURE, sources=["own/libtwice.o"]))
    assert js.native(CALLS_C, SIGNATURE, libraries=["own/libtwice.o"]).f(1.0) == 2
    advice("to library_dirs=", lambda: js.native(CALLS_C, SIGNATURE, libraries=["twice"]))
    mangled = CALLS_C.replace('extern "C"', "")
    pattern = r'declare it extern "C"\nLink with (.*)'
    cure = advice(pattern, lambda: js.native(mangled, SIGNATURE, library_dirs=["own"]))
    assert js.native(CALLS_C, SIGNATURE, library_dirs=["own"], **keywords(cure)).f(1.0) == 2


@pytest.mark.skipif("fma" not in system.this_cpu().features, reason="it needs x86-64 with FMA")
def test_saving_code_for_newer_cpus():
    source = """
    extern "C" void f(float x, float& y) {
      const float v __attribute__((vector_size(16))) = {x};
      y = __builtin_ia32_vfmaddps(v, v, v)[0];
    }"""
    cure = advice("with (flags=.*)", lambda: js.save(js.native(source, SIGNATURE), "f.jsl"))
    js.save(js.native(source, SIGNATURE, **keywords(cure)), "f.jsl")
    assert js.load("f.jsl").f(1.0) == 2


def test_settings(monkeypatch, cache):
    require(shutil.which("g++"), "g++")
    monkeypatch.setenv("CXX", "absent")
    advice("set CXX", lambda: js.native(TWICE, SIGNATURE))
    monkeypatch.setenv("CXX", "g++")
    monkeypatch.setenv("JAXSPLICE_CACHE_SIZE", "large")
    size = advice(r"such as (\w+)", lambda: js.native(TWICE, SIGNATURE))
    monkeypatch.setenv("JAXSPLICE_CACHE_SIZE", size)
    assert js.native(TWICE, SIGNATURE).f(1.0) == 2


def test_function_pointers(make_library, tmp_path):
    path = make_library(
        tmp_path / "libg.so", IN_C + "void h(const short* x, short* y) { *y = *x; }"
    )
    advice("use js.extern", lambda: js.load(path))
    advice("use CDLL", lambda: js.extern(SIGNATURE, ctypes.PyDLL(path).g))
    advice("write a type such as", lambda: js.extern("(x: T) -> T", ctypes.CDLL(path).g))
    assert js.extern(SIGNATURE, ctypes.CDLL(path).g)(1.0) == 2
    array = advice("use an array, (.*)", lambda: js.extern("(x: f16) -> f16", ctypes.CDLL(path).h))
    assert js.extern(f"(x: {array}) -> {array}", ctypes.CDLL(path).h)(jnp.ones(1, "f2")) == 1
    advice("use js.host", lambda: js.extern(SIGNATURE, np.sqrt))


def host(signature=SIGNATURE, function=lambda x: 2 * x, **options):
    return js.host(signature, **options)(function)


# An argument's type, and a value that is not of it.
ARGUMENTS = {
    "a list": ("f32[n]", [1.0]),
    "an array": ("f32", jnp.int32(1)),
    "a NumPy array": ("bf16", np.float64(1)),
    "a Python float": ("i32", 1.0),
}


@pytest.mark.parametrize(("declared", "value"), ARGUMENTS.values(), ids=ARGUMENTS)
def test_an_argument(declared, value):
    op = host(f"f(x: {declared}) -> {declared}")
    cure = advice(r"write (.*\)) \(x:", lambda: op(value))
    assert op(eval(cure, {"x": value, "jnp": jnp})) == 2


def test_64_bits():
    op = host("f(x: f64) -> f64")
    cure = advice("call (.*) first", lambda: op(1.0))
    before = jax.config.jax_enable_x64
    try:
        eval(cure)
        assert op(1.0) == 2
    finally:
        jax.config.update("jax_enable_x64", before)


def test_signatures():
    static = advice("add '(.*)'", lambda: host("f(x: f32) -> f32[n]"))
    op = host(f"f(x: f32, {static}) -> f32[n]", lambda x, n: np.full(n, x))
    advice("pass n=<int>", lambda: op(1.0))
    advice("static_argnames", lambda: jax.jit(lambda n: op(1.0, n=n))(2))
    assert jax.jit(lambda n: op(1.0, n=n), static_argnames="n")(2).sum() == 2
    plain = advice("write (.*), or", lambda: op(1.0, n=jnp.int32(2)))
    assert op(1.0, n=eval(plain, {"np": np, "n": jnp.int32(2)})).sum() == 2
    total = host("f(*, t: tuple[int, ...]) -> i32", lambda t: sum(t))
    for t in (np.arange(3), (1, jnp.int32(2))):
        plain = advice("write (.*), or", lambda t=t: total(t=t))
        assert total(t=eval(plain, {"np": np, "t": t})) == 3
    advice("static_argnames", lambda: jax.jit(lambda t: total(t=t))((1, 2)))
    assert jax.jit(lambda t: total(t=t), static_argnames="t")((1, 2)) == 3
    named = advice(r"as in (x: .*\])", lambda: host("f(x: f32[..., n]) -> f32"))
    assert host(f"f({named}) -> f32", np.sum)(jnp.ones((1, 2))) == 2
    example = advice(r"as in @(js.host\(.*\))", lambda: js.host(np.sqrt))
    assert eval(example)(np.sqrt)(jnp.full(1, 4.0)) == 2


# A host function, its options, the advice, and the two once that is followed.
KEPT = []
FUNCTIONS = {
    "out": (
        lambda x, out: 2 * x,
        {"out": True},
        r"out\[...\] = value",
        lambda x, out: out.fill(2),
        {},
    ),
    "a cast": (lambda x: 2j * x, {}, "cast it yourself", lambda x: (2j * x).imag, {}),
    "a kept view": (lambda x: KEPT.append(x) or 2 * x, {}, "copy=True", None, {"copy": True}),
}


@pytest.mark.parametrize(
    ("function", "options", "pattern", "mended", "more"), FUNCTIONS.values(), ids=FUNCTIONS
)
def test_a_host_function(function, options, pattern, mended, more):
    signature, x = "f(x: f32[n]) -> f32[n]", jnp.ones(1)
    advice(pattern, lambda: host(signature, function, **options)(x), FAILURE)
    assert host(signature, mended or function, **options | more)(x) == 2


RULES = {
    "defjvp": lambda f: f.defjvp(lambda xs, dxs: (f(*xs), 2 * dxs[0])),
    "defvjp": lambda f: f.defvjp(lambda x: (f(x), None), lambda _, g: (2 * g,)),
    "deftranspose": lambda f: f.deftranspose(lambda g, x: 2 * g),
    "defreference": lambda f: f.defreference(lambda x: 2 * x),
}
# The rule that an op has, a use that needs another, and each that the message offers.
DERIVATIVES = [
    *((None, jax.grad, name) for name in RULES),
    *((None, jax.jacfwd, name) for name in RULES),
    *(("defvjp", jax.jacfwd, name) for name in ["defjvp", "defreference"]),
    (None, lambda f: lambda x: jax.linear_transpose(f, x)(x)[0], "deftranspose"),
]


@pytest.mark.parametrize(("has", "derivative", "offered"), DERIVATIVES)
def test_a_missing_rule(has, derivative, offered):
    op = host()
    if has:
        RULES[has](op)
    advice(offered, lambda: derivative(op)(1.0))
    RULES[offered](op)
    if (derivative, offered) == (jax.jacfwd, "defvjp"):  # The next message names what is lacking.
        RULES[advice(r"Add f\.(\w+)", lambda: derivative(op)(1.0))](op)
    assert derivative(op)(1.0) == 2


def test_no_derivative_wanted():
    op = host()
    advice("through jax.lax.stop_gradient", lambda: jax.grad(lambda x: x * op(x))(1.0))
    assert jax.grad(lambda x: x * op(jax.lax.stop_gradient(x)))(1.0) == 2


def test_another_process():
    lib = js.native(TWICE, SIGNATURE)
    js.save(lib, "f.jsl")
    advice("Only ops from js.native", lambda: jax.export.export(jax.jit(host()))(1.0))
    export = jax.export.export(jax.jit(js.load("f.jsl").f), disabled_checks=js.export_checks())
    assert export(1.0).call(1.0) == 2


def exported(function):
    program = jax.export.export(jax.jit(function), disabled_checks=js.export_checks())(1.0)
    return program.serialize()


def test_a_program_whose_library_is_not_loaded():
    old = js.native("void f(float x, float& y) { y = 7 * x; }", SIGNATURE)
    pathlib.Path("program").write_bytes(exported(old.f))
    js.save(old, "f.jsl")
    run_python(f"""
    from support import FAILURE, advice
    stored = lambda: jax.export.deserialize(bytearray(open("program", "rb").read()))
    exported, lib = stored(), js.native({TWICE!r}, {SIGNATURE!r})
    exec(advice(r"(?s)js.load before.*with: (.*?lib\\))", lambda: exported.call(1.0), FAILURE))
    assert exported.call(1.0) == 2
    js.load("f.jsl")
    assert stored().call(1.0) == 7
    """)


def test_relinking():
    def relinked(other, lib):
        return js.relink(jax.export.deserialize(exported(lambda x: other(old.f(x)))), lib)

    source = "void f(float x, float& y) { y = 3 * x; } void g(float x, float& y) { y = 5 * x; }"
    old, new = js.native(source, SIGNATURE), js.native(TWICE, SIGNATURE)
    advice("the whole library", lambda: relinked(abs, new.f), TypeError)
    assert relinked(abs, new).call(1.0) == 2
    advice("with a name for each", lambda: relinked(new.f, new))
    assert relinked(js.native(source, "g(x: f32) -> f32").g, new).call(1.0) == 10


@pytest.mark.several_devices
@pytest.mark.parametrize("shape", [(2,), (3, 2)])
def test_a_sharded_core_axis(shape):
    op = host("f(x: f32[n]) -> f32", np.sum)
    mesh = jax.make_mesh((2,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(jnp.ones(shape), jax.P(*[None] * (len(shape) - 1), "d"))
        cure = advice("gather it with (.*)", lambda: op(x))
        assert (op(eval(cure)) == 2).all()


@js.resource
class Total:
    def __init__(self):
        self.total = 0

    @js.method("(x: f32)")
    def add(self, x):
        self.total += x

    @js.method("(x: f32[...])")
    def add_all(self, x):
        self.total += x.sum()


def test_a_resource():
    total, x = Total(), jnp.ones(2)
    advice(r"Add '...' to its signature, or call it in lax.scan", lambda: jax.vmap(total.add)(x))
    jax.vmap(total.add_all)(x)
    jax.lax.scan(lambda _, x: (None, total.add(x)), None, x)
    cure = advice(r"itself: (unwrap.*)", lambda: total.total, AttributeError)
    assert eval(f"total.{cure}") == 4


@pytest.mark.several_devices
def test_a_write_in_a_shard_map():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")

    def write(total):
        x = jax.device_put(jnp.ones(2), jax.NamedSharding(mesh, jax.P("d")))
        return jax.jit(
            jax.shard_map(total.add_all, mesh=mesh, in_specs=jax.P("d"), out_specs=None)
        )(x)

    cure = advice(r"its own with (.*), \.\.\.\)", lambda: write(Total()))
    own = eval(cure + ")")
    advice("inside a jax.shard_map", lambda: own.add(1.0))
    write(own)
    js.sync()


def test_the_gpus_share_of_a_library(monkeypatch):
    monkeypatch.setattr("jaxsplice._build.cuda.code.can_build", lambda: False)
    pathlib.Path("more.cu").touch()
    advice("with cuda=Path", lambda: js.native(TWICE, SIGNATURE, sources=["more.cu"]))
    start = advice(r"as in '(.*), \.\.\.", lambda: js.native(TWICE, SIGNATURE, cuda="int n;"))
    launcher = start + ", js::In<float, 0> x, js::Out<float, 0> y) {}"
    assert js.native(TWICE, SIGNATURE, cuda=launcher, sources=["more.cu"]).f(1.0) == 2


def test_what_check_finds():
    signature, x = "f(x: f32[n]) -> f32[n]", jnp.ones(2)
    source = (
        "void f(js::In<float, 1> x, js::Out<float, 1> y) { *(float*)x.data() = y(0) = y(1) = 2; }"
    )
    op = js.native(source, signature).f
    advice("outside jit", lambda: jax.jit(lambda x: js.check(op, x))(x))
    result = advice("in place, as '(.*?)'", lambda: js.check(op, x), (js.Error, AssertionError))
    js.check(js.native("void f(js::Out<float, 1> x) { x(0) = 2; }", f"f(x: f32[n]) {result}").f, x)


def test_callbacks_and_taps():
    def call(x):
        return js.pure_callback(lambda x: 2 * x, jax.ShapeDtypeStruct((), "f4"), x)

    advice("inside jax.custom_jvp", lambda: jax.grad(call)(1.0), Exception)
    wrapped = jax.custom_jvp(call)
    wrapped.defjvp(lambda xs, dxs: (call(*xs), 2 * dxs[0]))
    assert jax.grad(wrapped)(1.0) == 2
    packed, seen = jnp.ones((), jnp.int4), []
    advice("convert it to a wider type", lambda: js.tap(seen.append, packed))
    js.tap(seen.append, packed.astype("i1"))
    js.sync()
    assert seen == [1]


def test_a_rule_that_closes_over_a_tracer():
    def closing(x):
        op = host()
        op.defjvp(lambda xs, dxs: (op(*xs), x * dxs[0]))
        op.def_vmap(lambda size, batched, y: (x * y, True))
        return op(jnp.ones(2))

    advice("as an argument of the op", lambda: jax.jit(closing)(2.0))
    op = host("f(x: f32, y: f32) -> f32", np.multiply)
    op.def_vmap(lambda size, batched, x, y: (x * y, True))
    assert jax.jit(lambda x: op(x, jnp.ones(2)))(2.0).tolist() == [2, 2]


def test_tables():
    def table(**options):
        return embedding.Table(
            1, optimizer=embedding.SGD(1.0), initializer=embedding.Zeros(), **options
        )

    small = table(key_dtype="int32")
    for ids in ([2**40], embedding.keys([2**40])):
        cure = advice('table with (key_dtype="int64")', lambda ids=ids: small.lookup(ids))
        assert table(**keywords(cure)).lookup(ids) == 0
    cure = advice("pass (.*) if it does", lambda: small.lookup(jnp.ones(1, "u4")))
    assert small.lookup(eval(cure, {"ids": jnp.ones(1, "u4")})) == 0
    large = table()
    advice(r"embedding.keys\(numpy_array\)", lambda: large.lookup(jnp.ones(1, "i4")))
    assert large.lookup(embedding.keys(np.ones(1, "i4"))) == 0
    advice("as a string", lambda: embedding.keys([2**70]))
    ids = embedding.keys([str(2**70)])
    cure = advice(r"against: (table.embed\(.*?\))", lambda: large.embed(ids, None))
    jax.grad(lambda params: eval(cure, {"table": large, "ids": ids, "params": params}).sum())(
        {"bias": 0.0}
    )
    cure = advice("call (table.step.*)", lambda: embedding.SGD(abs))
    eval(cure, {"table": large, "schedule": abs, "count": 2.0})
    advice(r"table.save\(folder\) and Table.load", lambda: pickle.dumps(large))
    large.save("folder")
    assert embedding.Table.load("folder").lookup(ids) == -2


def test_an_unsigned_id_in_a_table_of_64_bit_keys():
    ids, small = jnp.ones(1, "u4"), embedding.Table(1, key_dtype="int32")
    cure = advice(r'table with (key_dtype="int64").*embedding\.keys', lambda: small.lookup(ids))
    large = embedding.Table(1, **keywords(cure))
    assert large.lookup(embedding.keys(np.asarray(ids))).shape == (1, 1)


def test_checkpoints():
    table, error = embedding.Table(3), embedding.CheckpointError
    table.insert([1], [[1, 2, 3]])
    pathlib.Path("manifest.json").write_text("{}")
    advice("save to an empty folder", lambda: table.save("."), error)
    pathlib.Path("empty").mkdir()
    table.save("empty")
    assert embedding.Table.load("empty").lookup([1]).tolist() == [[1, 2, 3]]

    for stem in ["ads_mht_1of1", "users_mht_1of1"]:
        np.array([7], "<i8").tofile(f"{stem}-keys")
        np.full(3, len(stem), "<f4").tofile(f"{stem}-values")
    name = advice(r"holds \['(\w+)'.*as name=", lambda: embedding.Table.from_tfra(".", 2), error)
    dim = advice(r"have (dim=\d+)", lambda: embedding.Table.from_tfra(".", 2, name=name), error)
    read = functools.partial(embedding.Table.from_tfra, ".", name=name, **keywords(dim))
    found = read(
        **keywords(advice(r'sizes fit (saved_keys="int64", saved_rows="\w+")', read, error))
    )
    assert found.lookup([7]).tolist() == [[12] * 3]
