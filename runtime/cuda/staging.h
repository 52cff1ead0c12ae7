// Host code in a GPU program: host ops, taps, CPU kernels and the methods of CPU objects.
#pragma once

#include "core/kernel.h"
#include "cuda/driver.h"

namespace jaxsplice::cuda {

// Copies the declared arguments to the host, waits for the stream, runs the call, and queues the
// copies of its results. Operands that only order the call stay where they are. Throws Failure.
void run_staged(const Call& call, Stream stream);

}  // namespace jaxsplice::cuda
