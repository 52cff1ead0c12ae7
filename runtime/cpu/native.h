// Compiled kernels on the CPU.
#pragma once

#include <mutex>
#include <string>

#include "core/batch.h"
#include "core/context.h"
#include "core/kernel.h"

namespace jaxsplice {

// The lock that kernels with this name share, or null if the name is empty.
std::mutex* named_lock(const std::string& name);

class NativeKernel : public Kernel {
 public:
  // Kernels with the same non-empty `lock_name` never run at the same time.
  NativeKernel(Layout layout, JsKernel function, void* data, const std::string& lock_name);
  void run(const Call& call) const override;

 private:
  struct Work;

  JsKernel function_;
  void* data_;
  std::mutex* lock_;
};

// With `...` a native function sees one batch axis, however many the call has. Holds such shapes.
class FlatShapes {
 public:
  FlatShapes(const Layout& layout, Batch& batch) {
    if (layout.takes_batch) flatten(layout, batch);
  }

 private:
  void flatten(const Layout& layout, Batch& batch);
  std::vector<int64_t> shapes_;
};

// Runs a constructor or destructor outside XLA, and returns JsCall::self. Throws Failure.
void* invoke(JsKernel function, const Statics& statics, void* self, const std::string& lock_name);

}  // namespace jaxsplice
