"""What `import jaxsplice` adds to importing JAX."""

import os
import statistics
import subprocess
import sys

import harness

PROGRAM = """
import time, jax
start = time.perf_counter()
import jaxsplice
print(time.perf_counter() - start)
"""

if __name__ == "__main__":
    # An installed package has its bytecode, which the first run writes here.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    runs = [subprocess.check_output([sys.executable, "-c", PROGRAM], env=env) for _ in range(8)]
    added = 1e3 * statistics.median(map(float, runs[1:]))
    harness.figure("import jaxsplice, after JAX", added, "ms", at_most=200)
