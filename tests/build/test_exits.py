"""`exit`, `abort` and a failed `assert` are an op's error, wherever a jump is sound."""

import shutil
import signal

import numpy as np
import pytest
from build.test_escapes import PRELUDE, SURE, ended
from sharding.meshes import make_mesh, put, run
from support import require, run_python

import jaxsplice as js

SOURCE = """
#include <cassert>
#include <cstdlib>
void quits(js::In<float, 1> x, float& y) {
  assert(x(0) != -1);
  if (x(0) == -2) std::exit(0);
  if (x(0) == -3) std::abort();
  if (x(0) == -4) try { throw 5; } catch (int) { std::exit(4); }
  y = x(0) + std::uncaught_exceptions() + bool(std::current_exception());
}
void body(js::Context& c, float x, float& y) {
  c.parallel_for(64, 1, [&](int64_t) { assert(x > 0); });
  y = x;
}
"""


def test_each_fails_its_call_and_the_next_works(compiler):
    code = f"""
    lib = js.native({SOURCE!r}, "quits(x: f32[n]) -> f32", "body(x: f32) -> f32")
    texts = [r"assert.x.0. != -1. failed at .*:5", r"exit.0. was called", "abort.. was", "exit.4."]
    for number, text in enumerate(texts, 1):
        bad = jnp.ones((3000, 1)).at[2900].set(-number)
        fails(lib.quits, bad, match=rf"quits: {{text}}.* \\(at index \\(?2900")
        fails(lib.quits, bad[2900], match=text)
        assert lib.quits(jnp.ones(1)) == 1
    fails(lib.body, -1.0, match="assert.x > 0. failed")
    assert lib.body(2.0) == 2
    with pytest.raises(js.BuildError, match="initializer .* exit.3."):
        js.native("#include <cstdlib>\\nint x = (exit(3), 1); void f(float) {{}}", "f(x: f32)")
    print("went on")
    """
    assert "went on" in run_python(code, prelude=PRELUDE)


@pytest.mark.parametrize("flags", ["", "-flto -s"])
def test_in_a_c_file_and_on_one_shard(tmp_path, flags):
    path = tmp_path / "half.c"
    path.write_text(
        "#include <stdlib.h>\nfloat half(float x) { if (x < 0) exit(1); return x / 2; }"
    )
    source = """extern "C" float half(float) noexcept;
    float f(float x) { return half(x); }
    float sure(float x) noexcept { return half(x); }"""
    code = f"""
    from sharding.meshes import make_mesh, put, run
    lib = js.native({source!r}, "f(x: f32) -> f32", "sure(x: f32) -> f32",
                    sources=[{str(path)!r}], flags={flags.split()})
    good, bad = (put(make_mesh(x=4), jnp.array([2.0, 2, 2, last]), "x") for last in (2, -2))
    total = jax.jit(lambda x: lib.f(x).sum())
    fails(total, bad, match="exit.1. was called")
    assert total(good) == 4 and not run(lib.sure, good)[1]
    print("went on")
    """
    assert "went on" in run_python(code, prelude=PRELUDE, env={"JAX_NUM_CPU_DEVICES": "4"})


@pytest.mark.parametrize("call, status", [("exit(3)", 3), ("assert(x > 0)", -signal.SIGABRT)])
def test_a_library_with_locks_ends_the_process(call, status):
    source = f"""#include <cassert>
    #include <mutex>
    std::mutex mutex;
    float f(float x) {{ std::lock_guard lock(mutex); {call}; return x; }}"""
    assert ended(f"js.native({source!r}, 'f(x: f32) -> f32').f(-1.0).item()")[0] == status


def test_where_it_ends_the_process_devices_share_nothing():
    source = """#include <cassert>
    #include <pthread.h>
    pthread_mutex_t mutex;
    float f(float x) { pthread_mutex_trylock(&mutex); assert(x > 0); return x; }"""
    code = f"""
    from sharding.meshes import make_mesh, put, run
    f = js.native({source!r}, "f(x: f32) -> f32").f
    print(bool(run(f, put(make_mesh(x=4), jnp.ones(4), "x"))[1]))
    """
    assert run_python(code, prelude=PRELUDE, env={"JAX_NUM_CPU_DEVICES": "4"}).split() == ["False"]


def test_in_derivatives_and_a_saved_library(tmp_path):
    source = (
        "#include <cassert>\ntemplate <class T> void f(T x, T& y) { assert(x > 0); y = x * x; }"
    )
    code = f"""
    lib = js.native({source!r}, "f(x: T) -> T", types={{"T": ["f32"]}}, derive=True)
    js.save(lib, {str(tmp_path / "f.jsl")!r}, derivatives=1)
    for op in (lib.f, js.load({str(tmp_path / "f.jsl")!r}).f):
        fails(jax.grad(op), -1.0, match="assert.x > 0. failed")
        print(jax.grad(op)(3.0))
    """
    assert run_python(code, prelude=PRELUDE).split() == ["6.0"] * 2


def test_a_forked_child_does_exit():
    source = """#include <stdlib.h>
    #include <sys/wait.h>
    #include <unistd.h>
    int32_t f(int32_t code) {
      int status;
      if (pid_t child = fork()) return waitpid(child, &status, 0), WEXITSTATUS(status);
      on_exit([](int code, void*) { _exit(code); }, nullptr);
      exit(code);
    }"""
    code = f"print(js.native({source!r}, 'f(code: i32) -> i32').f(7))"
    assert run_python(code, prelude=PRELUDE).split() == ["7"]


def test_a_wrapper_of_the_users_own_is_kept():
    source = """#include <cassert>
    #include <cstdlib>
    extern "C" void __wrap_exit(int) { std::_Exit(9); }
    float f(float x) { assert(x > 0); std::exit(1); }"""
    build = f"js.native({source!r}, 'f(x: f32) -> f32', flags=['-Wl,--wrap=exit'])"
    assert ended(f"{build}.f(1.0).item()")[0] == 9


def test_fortrans_exit_and_checks(tmp_path):
    require(shutil.which("gfortran"), "gfortran")
    path = tmp_path / "halve.f90"
    path.write_text("""
    subroutine halve(x, y)
      real :: x, y, halves(3) = [0.5, 1.0, 1.5], square(3, 3) = 1
      if (x == -1) call exit(4)
      if (x == -2) call abort()
      if (x > 5) halves = matmul(square, halves(:int(x) - 4))
      y = halves(int(x))
    end
    """)
    code = f"""
    options = dict(sources=[{str(path)!r}], flags="-fcheck=bounds")
    sure = js.native({SURE!r}, "sure(x: f32) -> f32", **options).sure
    fails(sure, -1.0, match="Fortran's EXIT 4")
    fails(sure, 5.0, match="run-time error: Index '5' .* 'halves' .* At line 7")
    fails(sure, -2.0, match="Fortran's ABORT")
    fails(sure, 6.0, match="run-time error: Incorrect extent")
    print(sure(3.0))
    """
    assert run_python(code, prelude=PRELUDE).split() == ["1.5"]


def test_fortran_that_cannot_exit_costs_other_kernels_no_collective(tmp_path):
    require(shutil.which("gfortran"), "gfortran")
    (path := tmp_path / "stops.f90").write_text("subroutine stops()\nstop\nend")
    lib = js.native("float f(float x) { return x + 1; }", "f(x: f32) -> f32", sources=[path])
    assert not run(lib.f, put(make_mesh(x=4), np.ones(4, np.float32), "x"))[1]


def test_an_exit_of_the_users_own_is_called(tmp_path):
    (path := tmp_path / "own.c").write_text(
        "#include <setjmp.h>\njmp_buf back;\nvoid exit(int status) { longjmp(back, status); }"
    )
    source = """#include <csetjmp>
    #include <cstdlib>
    extern "C" jmp_buf back;
    float f(float x) { if (x < 0) abort(); if (!setjmp(back)) exit(1); return 7; }"""
    code = f"""
    f = js.native({source!r}, "f(x: f32) -> f32", sources=[{str(path)!r}]).f
    fails(f, -1.0, match="abort")
    print(f(1.0))
    """
    assert run_python(code, prelude=PRELUDE).split() == ["7.0"]


@pytest.mark.parametrize("flags, compilations", [([], 1), (["-x", "c++"], 2)])
def test_how_often_it_is_compiled_and_that_the_cache_may_move(tmp_path, flags, compilations):
    (compiler := tmp_path / "counting").write_text(
        f'#!/bin/sh\necho "$@" >> {tmp_path}/log\nexec c++ "$@"'
    )
    compiler.chmod(0o755)
    source = "#include <cassert>\nfloat f(float x) { assert(x > 0); return x; }"
    code = f"fails(js.native({source!r}, 'f(x: f32) -> f32', flags={flags}).f, -1.0, match='x > 0')"
    for here, there in [("first", "second"), ("second", "third")]:
        env = {"CXX": str(compiler), "JAXSPLICE_CACHE_DIR": str(tmp_path / here)}
        run_python(code, prelude=PRELUDE, env=env)
        (tmp_path / here).rename(tmp_path / there)
    assert (tmp_path / "log").read_text().count("/unit.cc") == compilations
