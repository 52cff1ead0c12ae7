"""What every benchmark shares: interleaved timing, peak memory, and one printed row a case.

    import harness

    harness.compare("softplus, 1M", lambda: ours(x), {"jax.nn": lambda: theirs(x)}, faster=2)

A machine's speed drifts, so a figure is always a ratio to a peer timed in the same rounds.
With JAXSPLICE_BENCH_JSON=FILE, each row is also appended to FILE as one line of JSON.
"""

import ctypes
import dataclasses
import gc
import importlib
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import ModuleType

import jax

# One call of the work. JAX arrays that it returns are waited for.
Work = Callable[[], object]

SAMPLE_SECONDS = 0.02


@dataclasses.dataclass(frozen=True)
class Timing:
    """The median time of one call, and how far a call raises the resident memory, if known."""

    seconds: float
    threads: float  # How many were busy on average: the process's CPU time over the time elapsed.
    peak_bytes: int | None = None


def measure(
    works: Mapping[str, Work], *, rounds: int = 9, calls: int | None = None, per: int = 1
) -> dict[str, Timing]:
    """Times each callable once a round, after warming it up.

    A sample is `calls` calls in a row: by default, enough to fill 20 ms. Times are divided by
    `per`, for a call that holds many steps or items.
    """
    counts = {}
    for name, work in works.items():
        sample(work)
        counts[name] = calls or _calls_to_fill_a_sample(work)
    names = list(works)
    samples: dict[str, list[Timing]] = {name: [] for name in names}
    for turn in range(rounds):
        # Rotating the order keeps any one callable from always following the same other.
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(sample(works[name], counts[name]))
    return {name: median(samples[name], per, peak_memory(works[name])) for name in names}


def sample(work: Work, calls: int = 1) -> Timing:
    """The mean of some calls in a row."""
    start, cpu_start = time.perf_counter(), _cpu_seconds()
    for _ in range(calls):
        result = work()
        # Walking a pytree costs more than the smallest calls that are timed here.
        if wait := getattr(result, "block_until_ready", None):
            wait()
        elif result is not None:
            jax.block_until_ready(result)
    elapsed = time.perf_counter() - start
    return Timing(elapsed / calls, (_cpu_seconds() - cpu_start) / elapsed)


def median(samples: Sequence[Timing], per: int = 1, peak_bytes: int | None = None) -> Timing:
    seconds = statistics.median(each.seconds for each in samples)
    return Timing(seconds / per, statistics.median(each.threads for each in samples), peak_bytes)


def compare(
    case: str,
    ours: Work,
    peers: Mapping[str, Work],
    *,
    faster: float | None = None,
    at_most: float | None = None,
    rounds: int = 9,
    calls: int | None = None,
    per: int = 1,
) -> float:
    """Measures `ours` and `peers` together, and reports against the fastest peer."""
    timings = measure({"": ours, **peers}, rounds=rounds, calls=calls, per=per)
    best = min(peers, key=lambda name: timings[name].seconds)
    return report(case, timings[""], best, timings[best], faster=faster, at_most=at_most)


def report(
    case: str,
    ours: Timing,
    peer: str,
    theirs: Timing,
    *,
    faster: float | None = None,
    at_most: float | None = None,
) -> float:
    """Prints a row and returns its ratio.

    The target is to be `faster` times as fast as the peer, or to take `at_most` times its time.
    """
    speedup = theirs.seconds / ours.seconds
    if at_most is not None:
        ratio, target, met = 1 / speedup, f"at most {at_most:g}x", 1 / speedup <= at_most
    elif faster is not None:
        ratio, target, met = speedup, f"{faster:g}x faster", speedup >= faster
    else:
        ratio, target, met = speedup, None, None
    wording = "faster" if at_most is None else "the time"
    _emit(
        f"{_time(ours.seconds)} | {peer} {_time(theirs.seconds)} | {ratio:.2f}x {wording}"
        f"{_verdict(target, met)} | threads {ours.threads:.1f} vs {theirs.threads:.1f}"
        f" | peak {_size(ours.peak_bytes)} vs {_size(theirs.peak_bytes)}",
        case=case,
        peer=peer,
        ours=dataclasses.asdict(ours),
        theirs=dataclasses.asdict(theirs),
        speedup=speedup,
        faster=faster,
        at_most=at_most,
        met=met,
    )
    return ratio


def figure(case: str, value: float, unit: str = "", *, at_most: float | None = None) -> None:
    """Prints a row for a figure that has no peer, such as an error or a size."""
    value = float(value)
    met = None if at_most is None else value <= at_most
    target = None if at_most is None else f"at most {at_most:g} {unit}".rstrip()
    text = f"{value:.3g} {unit}".rstrip() + _verdict(target, met)
    _emit(text, case=case, value=value, unit=unit, at_most=at_most, met=met)


def optional(module: str) -> ModuleType | None:
    """Imports a peer, or gives None where it is absent or does not work with this JAX."""
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def missing(case: str, peer: str) -> None:
    """Prints that a case was not run for want of a peer."""
    _emit(f"not run: {peer} cannot be imported", case=case, missing=peer)


def peak_memory(work: Work) -> int | None:
    """The bytes by which one call raises the resident memory. Only Linux can tell.

    Memory that an allocator keeps from earlier calls, up to a few MiB, is not counted.
    """
    gc.collect()
    try:
        # Freed memory that the allocator still holds would hide what the call needs.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _status("VmRSS")
    except (AttributeError, OSError):
        return None
    result = jax.block_until_ready(work())
    peak = _status("VmHWM")
    del result
    return max(peak - before, 0)


def peak_figure(case: str, work: Work, *, at_most: float) -> None:
    """Prints a row for the memory of a compiled call, in MiB."""
    if (peak := peak_memory(work)) is not None:
        figure(f"{case}: peak memory", peak / 2**20, "MiB", at_most=at_most)


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    if found is None:
        raise OSError(f"the kernel does not report {field}")
    return int(found[1]) * 1024


def _cpu_seconds() -> float:
    """Of this process, and of those that it has waited for."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _calls_to_fill_a_sample(work: Work) -> int:
    calls = 1
    while (seconds := sample(work, calls).seconds) * calls < SAMPLE_SECONDS / 4:
        calls *= 4
    return max(1, round(SAMPLE_SECONDS / seconds))


def _verdict(target: str | None, met: bool | None) -> str:
    return "" if target is None else f" | target {target}: {'met' if met else 'SHORT'}"


def _time(seconds: float) -> str:
    for unit, scale in (("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3)):
        if seconds < 999.5 * scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def _size(count: int | None) -> str:
    return "n/a" if count is None else f"{count / 2**20:.1f} MiB"


def _emit(text: str, **row: object) -> None:
    print(f"{row['case']:<52} {text}", flush=True)
    if path := os.environ.get("JAXSPLICE_BENCH_JSON"):
        row = {"benchmark": Path(sys.argv[0]).stem, "jax": jax.__version__, **row}
        with open(path, "a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")
