// Parallel loops on XLA's thread pool.
#pragma once

#include <cstdint>

#include "core/xla.h"
#include "jaxsplice/abi.h"

namespace jaxsplice {

// See JsContext::parallel_for. The caller works too, and waits only for ranges that another thread
// has already begun. So a busy pool, or a loop inside a loop, cannot deadlock.
int parallel_for(const Xla& xla, int64_t count, int64_t grain, JsRange body,
                 void* closure) noexcept;

}  // namespace jaxsplice
