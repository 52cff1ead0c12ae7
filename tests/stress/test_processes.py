"""Child processes, and exit with work still queued."""

import select
import subprocess
import sys
import textwrap

import pytest
from support import PRELUDE, run_python

TWICE = 'js.native("void twice(float x, float& y) { y = 2 * x; }", "twice(x: f32) -> f32").twice'

# The matrix product sends the program to one of XLA's threads, so that it is still running.
BUSY = """
import os, signal, sys, threading, time, warnings
warnings.filterwarnings("ignore", ".*fork.*")
ones, running, release = jnp.ones((200, 200)), threading.Event(), threading.Event()

@js.resource
class Log:
    @js.method("(x: f32)")
    def wait(self, x):
        running.set()
        release.wait(60)
    @js.method("(x: f32)")
    def write(self, x):
        time.sleep(0.01)
        print("wrote")
    def close(self):
        print("closed")

log = Log()
"""


def test_children_forked_before_jax_starts_or_spawned_can_run_ops(tmp_path):
    (tmp_path / "parent.py").write_text(f"""{PRELUDE}
import multiprocessing
twice, sine = {TWICE}, js.host("(x: f32) -> f32")(np.sin)

def child(x):
    seen = []
    jax.jit(lambda x: js.tap(seen.append, twice(x) + sine(0.0)))(x)
    js.sync()
    return float(seen[0])

if __name__ == "__main__":
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(pool.apply(child, (1.0,)), child(2.0))
""")
    command = [sys.executable, tmp_path / "parent.py"]
    assert subprocess.check_output(command, timeout=120).split() == [b"2.0", b"4.0"] * 2


def test_a_child_forked_during_a_call_neither_hangs_nor_frees_its_parents_objects():
    printed = run_python(
        f"""
        twice, many = {TWICE}, np.ones(1_000_000, np.float32)
        twice(many).block_until_ready()
        jax.jit(lambda a: log.wait((a @ a).sum()))(ones)
        running.wait()
        if os.fork() == 0:
            signal.alarm(30)
            js.sync()
            log.close()
            for use in (lambda: log.write(1.0), log.unwrap, Log):
                try:
                    use()
                except js.Error as error:
                    print("spawn" in str(error))
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        release.set()
        log.write(1.0)
        """,
        prelude=PRELUDE + BUSY,
        env={"PYTHONUNBUFFERED": "1"},
    )
    assert printed.split() == ["True"] * 3 + ["3", "wrote", "closed"]


def test_exit_finishes_ordered_calls_and_then_closes_objects():
    printed = run_python(
        f"""
        twice = {TWICE}
        step = js.jit(lambda a: log.write(twice(a @ a).sum()))
        for _ in range(20):
            step(ones)
        """,
        prelude=PRELUDE + BUSY,
    )
    assert printed.split() == ["wrote"] * 20 + ["closed"]


def test_exit_does_not_wait_for_an_endless_run_of_pure_host_calls():
    printed = run_python("""
        import threading
        running = threading.Event()
        step = js.host("(x: f32) -> f32")(lambda x: running.set() or x)
        endless = lambda a: jax.lax.while_loop(lambda x: x > 0, step, (a @ a).sum())
        result = jax.jit(endless)(jnp.ones((200, 200)))
        print(running.wait())
    """)
    assert printed.split() == ["True"]


@pytest.mark.parametrize("jit", ["jax.jit", "js.jit"])
@pytest.mark.parametrize("start", ["run()", "threading.Thread(target=run).start()"])
def test_a_failure_first_seen_at_exit_sets_the_status(jit, start):
    code = f"""
        import threading, time
        def fail(x):
            time.sleep(0.3)
            print("ran", flush=True)
            raise OSError("disk full")
        def run():
            {jit}(lambda m: js.tap(fail, (m @ m)[0, 0]))(jnp.eye(200))
        {start}
    """
    with pytest.raises(AssertionError, match=r"(?s)^exit 1\n\s*ran\n.*no js\.sync.*disk full"):
        run_python(code)


def test_a_tap_that_waits_for_its_own_program_says_so():
    code = """
        import time
        results = []
        def report(x):
            while not results:
                time.sleep(0.01)
            print("reading", flush=True)
            print(results[0].tolist())
        results.append(js.jit(lambda m: js.tap(report, m[0, 0], through=m @ m))(jnp.eye(200)))
        time.sleep(60)
    """
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline() == b"reading\n"
            assert select.select([child.stderr], [], [], 10)[0]
            said = child.stderr.readline()
            assert b"tap(report) has been waiting" in said and b"at <string>:" in said
        finally:
            child.kill()
