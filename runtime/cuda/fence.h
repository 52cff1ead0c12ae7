// The fence of cpu/fence.h, for a report in device memory.
#pragma once

#include "core/xla.h"

namespace jaxsplice::cuda {

// Queues the exception being handled into the call's report. Returns false if it has none.
bool defer_exception(XLA_FFI_CallFrame* frame) noexcept;

XLA_FFI_Error* fence(XLA_FFI_CallFrame* frame) noexcept;

}  // namespace jaxsplice::cuda
