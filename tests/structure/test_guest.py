"""What jaxsplice leaves alone in the process, until a feature needs it."""

import jax
import jax.numpy as jnp
import numpy as np
from support import run_python

import jaxsplice as js

WATCH = """
import gc, signal, sys, warnings
import jax, jax.extend, jax.numpy as jnp, numpy as np
from jax._src.interpreters import ad, batching, mlir, partial_eval as pe

def sigint():
    import ctypes
    action = (ctypes.c_void_p * 32)()
    ctypes.CDLL(None).sigaction(signal.SIGINT, None, action)
    return action[0]

def snapshot():
    found = {"SIGINT": sigint(), "gc": list(gc.callbacks), "trace": sys.gettrace()}
    for title, module in list(sys.modules.items()):
        if title.startswith("jax._src"):
            owners = [module, *(each for each in vars(module).values() if isinstance(each, type))]
            for owner in owners:
                for name, value in vars(owner).items():
                    if type(value) is type(snapshot):
                        found[owner, name] = value
    tables = [ad.primitive_jvps, ad.primitive_transposes, batching.fancy_primitive_batchers]
    tables += [pe.custom_partial_eval_rules, pe.partial_eval_jaxpr_custom_rules, mlir._lowerings]
    return found | {(n, key): rule for n, table in enumerate(tables) for key, rule in table.items()}

def changed():
    now = snapshot()
    return [key for key, value in before.items() if now[key] != value]

signal.signal(signal.SIGINT, signal.default_int_handler)
jax.jit(jax.grad(jnp.sin))(1.0)
before = snapshot()
import jaxsplice as js
"""


def test_pure_native_ops_change_nothing_and_pass_through_no_cuda_code():
    printed = run_python(
        """
        import os
        files, home = set(), os.path.dirname(js.__file__)
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        op = js.native("void twice(float x, float& y) { y = 2 * x; }", "twice(x: f32) -> f32").twice
        op.deftranspose(lambda g, x: op(g))
        loop = lambda x: jax.lax.scan(lambda c, _: (op(c), None), x, length=2)[0]
        print(js.jit(jax.vmap(jax.grad(loop)))(jnp.ones(1)))
        js.sync()
        sys.setprofile(None)
        ours = [each.removeprefix(home) for each in files if each.startswith(home)]
        print(changed(), len(ours) > 20, [each for each in ours if "cuda" in each])
        js.tap(id, 1)
        print(len(changed()) > 0)
        """,
        prelude=WATCH,
    )
    assert printed.splitlines() == ["[4.]", "[] True []", "True"]


def test_a_first_rule_leaves_other_programs_compiled():
    traces, op = [], js.host("(x: f32) -> f32")(np.sin)
    other = jax.jit(lambda x: traces.append(x))
    other(1.0)
    op(jnp.ones(2))
    op.defjvp(lambda xs, dxs: (op(*xs), jnp.cos(*xs) * dxs[0]))
    other(1.0)
    assert len(traces) == 1
    slope = jax.jit(jax.grad(op))
    assert slope(0.0) == 1
    op.defjvp(lambda xs, dxs: (op(*xs), 5 * dxs[0]))
    assert slope(0.0) == 5
