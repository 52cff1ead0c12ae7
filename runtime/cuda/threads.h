// Threads for CPU kernels in a GPU program, to which XLA lends none.
#pragma once

#include "core/xla.h"

namespace jaxsplice::cuda {

// A copy of a call's frame whose thread pool is ours.
class ThreadedFrame {
 public:
  explicit ThreadedFrame(const XLA_FFI_CallFrame& frame);
  ThreadedFrame(const ThreadedFrame&) = delete;
  Xla xla() { return Xla(&frame_); }

 private:
  XLA_FFI_Api api_;
  XLA_FFI_CallFrame frame_;
};

}  // namespace jaxsplice::cuda
