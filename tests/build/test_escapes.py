"""What C++ or Fortran would end the process for is an op's error, wherever that is sound."""

import re
import shutil
import signal
import subprocess
import sys

import pytest
from support import require, run_python

from jaxsplice._os import jumps

SOURCE = """
#include <memory>
#include <vector>
std::shared_ptr<std::vector<float>> harmless = std::make_shared<std::vector<float>>(3);
__attribute__((noinline)) void check(float x) { if (x < 0) throw js::Error("%g < 0", x); }
void helper(float x) noexcept { check(x); }
struct Checked { float x; ~Checked() { check(x); } };

void helped(float x, float& y) { helper(y = x); }
void inlined(float x, float& y) { [&]() noexcept { check(x); }(); y = x; }
void scoped(float x, float& y) { Checked last{y = x}; }
void unwinding(float x, float& y) { Checked last{y = x}; check(x); }
void catching(float x, float& y) { try { check(y = x); } catch (...) { helper(x); } }
void simd(float x, float& y) {
#pragma omp simd
  for (int i = 0; i < 4; ++i) check(x);
  y = x;
}
void body(js::Context& c, float x, float& y) { c.parallel_for(4, [&](int) { helper(x); }); y = x; }
void rows(js::In<float, 1> x, float& y) { helper(y = x(0)); }

float setting;
struct Handle { Handle() { helper(setting); } };
void handle(js::Context& c, float x, float& y) { y = setting = x; c.per_device<Handle>(); }

// What earlier throws have left on this thread and in a loop that it starts while it has one.
void leftovers(js::Context& c, float x, int32_t& y) {
  y = std::uncaught_exceptions() + bool(std::current_exception());
  try {
    throw 5;
  } catch (int) {
    try { c.parallel_for(1, [&](int64_t) { helper(x); }); } catch (const js::Error&) { y += 10; }
    try { throw; } catch (int five) { y += five; }
  }
}

struct Box {
  Box(double first, double last) : last{float(last)} { helper(first); }
  void get(float x, float& y) const { helper(y = x); }
  Checked last;
};
struct Fixed {
  Fixed(float first, float last) : last{last} { helper(first); }
  void get(float x, float& y) const { helper(y = x); }
  Checked last;
};
"""
SCALAR = ["helped", "inlined", "scoped", "unwinding", "catching", "simd", "body"]
SIGNATURES = [
    *(f"{name}(x: f32) -> f32" for name in [*SCALAR, "handle", "Box.get", "Fixed.get"]),
    "rows(x: f32[n]) -> f32",
    "leftovers(x: f32) -> i32",
    "class Box(first: float, last: float)",
    "value Fixed(first: f32, last: f32)",
]
# GCC may drop the exception.
PRELUDE = """
import jax, jax.numpy as jnp, pytest, jaxsplice as js
from support import fails
THROWN = "(js::Error: -1 < 0|its text is lost.*)"
"""


def test_in_every_entry_of_a_library(compiler):
    code = f"""
    lib = js.native({SOURCE!r}, *{SIGNATURES})
    bad = jnp.ones(3000).at[2900].set(-1)
    ops = [getattr(lib, name) for name in {SCALAR}]
    ops += [lib.Box(first=1.0, last=1.0).get, lib.Fixed(1.0, 1.0).get]
    for op in ops * 2:
        fails(op, bad, match=THROWN)
        fails(op, -1.0, match=THROWN)
        assert lib.leftovers(-1.0) == 15 and op(2.0) == 2
    fails(lib.rows, bad[:, None], match=THROWN + r" \\(at index \\(?2900")
    fails(lib.body, bad, match=THROWN + r" \\(at index \\(?2900")
    fails(lib.helped, bad, match=r"helped: js::Error: -1 < 0(?! \\(at index)")  # No false one.

    fails(lib.handle, -1.0, match=THROWN)
    assert lib.handle(2.0) == 2  # The lock was let go.

    with pytest.raises(js.Error, match="Box.*" + THROWN):
        lib.Box(first=-1.0, last=1.0)
    with pytest.raises(js.Error, match="~Box.*" + THROWN):
        lib.Box(first=1.0, last=-1.0).close()
    fails(lib.Fixed(-1.0, 1.0).get, 1.0, match="constructor failed: .*" + THROWN)
    assert lib.Fixed(1.0, -1.0).get(3.0) == 3
    assert js.value_cache(max_objects=0).objects == 0  # A value's destructor has no call to fail.
    """
    run_python(code, prelude=PRELUDE)


def test_in_initializers_and_derivatives_of_several_libraries():
    code = """
    helper = 'void helper(bool bad) noexcept { if (bad) throw js::Error("%s", "-1 < 0"); }'
    square = "template <class T> void square(T x, T& y) { helper(x < 0); y = x * x; }"
    op = js.native(helper + square, "square(x: T) -> T", types={"T": ["f32"]}, derive=True).square
    with pytest.raises(js.BuildError, match="initializer threw .*" + THROWN):
        js.native(helper + "int global = (helper(true), 1); void f(float) {}", "f(x: f32)")
    for each, answer in [(op, 9), (jax.grad(op), 6)] * 2:
        fails(each, -1.0, match=THROWN)
        assert each(3.0) == answer
    """
    run_python(code, prelude=PRELUDE)


def ended(code):
    """How a program ends that ought not to reach its last line."""
    code = f"import jaxsplice as js\n{code}\nprint('went on')"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert "went on" not in done.stdout
    return done.returncode, done.stderr


def test_a_thread_of_the_users_own_reaches_the_earlier_handler():
    source = """
    #include <thread>
    void f(float x) { std::thread([] { throw js::Error("%s", "apart"); }).join(); }"""
    status, printed = ended(f"js.native({source!r}, 'f(x: f32)').f(1.0), js.sync()")
    assert status == -signal.SIGABRT
    assert "apart" in printed


HELPER = """
__attribute__((noinline)) void check(float x) { if (x < 0) throw js::Error("%g < 0", x); }
void helper(float x) noexcept { check(x); }
"""
# After a jump, the first would write to a freed buffer, and the others would hang.
UNSAFE = {
    "thread": """#include <thread>
    void f(float x, float& y) { std::thread t([&] { y = 1; }); check(x); t.join(); }""",
    "lock": """#include <mutex>
    void f(js::Context& c, float x, float& y) {
      std::mutex mutex;
      c.parallel_for(64, 1, [&](int64_t) { std::lock_guard lock(mutex); helper(y = x); });
    }""",
    "static": "void f(float x, float& y) { static float first = (helper(x), x); y = first; }",
}


@pytest.mark.parametrize("kind", UNSAFE)
def test_a_library_with_threads_or_locks_ends_the_process_and_names_the_op(kind):
    build = f"f = js.native({HELPER + UNSAFE[kind]!r}, 'f(x: f32) -> f32').f"
    status, printed = ended(f"{build}\ntry: f(-1.0).item()\nexcept Exception: pass")
    assert status == -signal.SIGABRT
    assert re.search(r"jaxsplice: f: (js::Error: -1 < 0|.*text is lost)\n.*or locks", printed)


def test_no_jump_passes_a_function_of_extern(tmp_path):
    path = str(tmp_path / "libf.so")
    source = 'static int f() { throw 5; }\nextern "C" float g(float) noexcept { return f(); }'
    command = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)
    build = f"import ctypes\ng = js.extern('(x: f32) -> f32', ctypes.CDLL({path!r}).g)"
    status, printed = ended(f"{build}\ntry: g(1.0).item()\nexcept Exception: pass")
    assert status == -signal.SIGABRT
    assert "jaxsplice: a function of js.extern: " in printed


def test_a_call_within_a_call_fails_alone():
    """The outer library is loaded last, so its handler is asked first."""
    code = f"""
    import ctypes
    source = {HELPER!r} + "float f(float x) {{ return helper(x), x; }}"
    inner = js.native(source, "f(x: f32) -> f32").f
    source = "float f(float x, int64_t address) {{ return ((float (*)(float))address)(x); }}"
    outer = js.native(source, "f(x: f32, *, address: int) -> f32").f

    @ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)
    def callback(x):
        fails(inner, x, match=THROWN)
        return 42.0

    assert outer(-1.0, address=ctypes.cast(callback, ctypes.c_void_p).value) == 42
    """
    run_python(code, prelude=PRELUDE)


def test_what_a_library_imports_decides(tmp_path, make_library):
    def is_safe(symbol, *options):
        code = f"void {symbol}(void); void call(void) {{ {symbol}(); }}"
        return jumps.are_safe(make_library(tmp_path / "libcall.so", code, "-w", *options))

    hazards = "pthread_create pthread_once pthread_rwlock_wrlock sem_wait mtx_lock dlsym"
    assert not any(
        map(is_safe, [*hazards.split(), "GOMP_critical_start", "_ZNSt3__15mutex4lockEv"])
    )
    assert is_safe("cbrt", "-fno-builtin", "-lm")
    assert is_safe("_ZNSt6thread20hardware_concurrencyEv")
    assert not is_safe("other", make_library(tmp_path / "libother.so", "void other(void) {}"))


FORTRAN = """
subroutine halve(x, y)
  real :: x, y
  if (x == -1) stop
  if (x == -2) stop 'too small'
  if (x == -3) stop 3
  if (x == -4) error stop
  if (x == -5) error stop 'far too small'
  if (x == -6) then
    print '(a)', ''
    error stop 6
  end if
  if (x == -7) then
    !$omp parallel num_threads(1)
    stop 7
    !$omp end parallel
  end if
  if (x == -8) print *, checked(x)
  if (x == -9) then
    !$omp critical
    if (x == -9) stop 9
    !$omp end critical
  end if
  y = x / 2
contains
  real function checked(x)
    stop
  end
end
"""
CALLER = """
#include <mutex>
#include <thread>
extern "C" void halve_(const float&, float&);
std::mutex mutex;
void halve(float x, float& y) { std::lock_guard lock(mutex); halve_(x, y); }
void apart(float x, float& y) { std::thread([&] { halve_(x, y); }).join(); }
"""
SURE = """
extern "C" void halve_(const float&, float&);
void sure(float x, float& y) noexcept { halve_(x, y); }
"""


def test_fortrans_stop(tmp_path):
    require(shutil.which("gfortran"), "gfortran")
    path = tmp_path / "halve.f90"
    path.write_text(FORTRAN)
    signatures = [f"{name}(x: f32) -> f32" for name in ["halve", "apart"]]
    build = f"lib = js.native({CALLER!r}, *{signatures}, sources=[{str(path)!r}], flags='-fopenmp')"
    code = f"""
    {build}
    sure = js.native({SURE!r}, "sure(x: f32) -> f32", sources=[{str(path)!r}]).sure
    for number, text in enumerate(["", " too small", " 3", "", " far too small", " 6"], 1):
        said = f"Fortran's {{'ERROR ' * (number > 3)}}STOP{{text}}"
        fails(lib.halve, jnp.array([1.0, -number]), match=said + r" \\(at index \\(?1")
        fails(sure, -1.0 * number, match=said)
        assert lib.halve(3.0) == sure(3.0) == 1.5
    print("went on")
    """
    assert "went on" in run_python(code, prelude=PRELUDE)  # A `stop` has the status 0.
    assert ended(f"{build}\nlib.apart(-5.0).item()") == (1, "ERROR STOP far too small\n")
    # In a parallel region, or with a lock that the next call would wait for.
    for x, status in [(-7.0, 7), (-8.0, 1), (-9.0, 9)]:
        found, printed = ended(f"{build}\nlib.halve({x}).item()")
        assert found == status and "jaxsplice: halve: Fortran's STOP" in printed


def test_a_procedure_that_has_stopped_runs_again_under_gfortrans_checks(tmp_path):
    require(shutil.which("gfortran"), "gfortran")
    path = tmp_path / "halve.f90"
    path.write_text(FORTRAN)
    options = f"sources=[{str(path)!r}], flags='-fcheck=all', parallel=False"
    code = f"""
    sure = js.native({SURE!r}, "sure(x: f32) -> f32", {options}).sure
    fails(sure, -3.0, match="Fortran's STOP 3")
    print(sure(3.0))
    """
    assert run_python(code, prelude=PRELUDE).split() == ["1.5"]
