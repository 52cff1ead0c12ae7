"""FBGEMM's table-batched embeddings, timed for features.py in a process with PyTorch and no JAX.

Each line of input is JSON: a case to set up, or a number of steps to time.
"""

import itertools
import json
import sys
import time

import numpy as np
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    BoundsCheckMode,
    ComputeDevice,
    EmbeddingLocation,
    OptimType,
    SplitTableBatchedEmbeddingBagsCodegen,
)


def stepper(path, keys, rate):
    """Steps through the batches in a file. SGD is fused into the backward pass."""
    arrays = np.load(path)
    ids, offsets, target = (torch.from_numpy(arrays[name]) for name in ("ids", "offsets", "target"))
    bags, dim = target.shape
    features = (offsets.shape[1] - 1) // bags
    tables = SplitTableBatchedEmbeddingBagsCodegen(
        [(keys, dim, EmbeddingLocation.HOST, ComputeDevice.CPU)] * features,
        optimizer=OptimType.EXACT_SGD,
        learning_rate=rate,
        bounds_check_mode=BoundsCheckMode.NONE,
        stochastic_rounding=False,
    )
    batches = itertools.cycle([(x[: o[-1]], o) for x, o in zip(ids, offsets, strict=True)])

    def step():
        rows = tables(*next(batches))
        # The loss's gradient by hand and in place, which is quicker than by autograd.
        gradient = rows.data.view(bags, features, dim).sub_(target[:, None])
        rows.backward(gradient.view_as(rows))

    return step


if __name__ == "__main__":
    print("ready", flush=True)
    for request in map(json.loads, sys.stdin):
        if isinstance(request, dict):
            step, request = stepper(**request), 3
        start, cpu_start = time.perf_counter(), time.process_time()
        for _ in range(request):
            step()
        elapsed, cpu = time.perf_counter() - start, time.process_time() - cpu_start
        time.sleep(0.02)  # OpenMP's threads spin for a while, and must not slow the next sample.
        print(json.dumps([elapsed / request, cpu / elapsed]), flush=True)
