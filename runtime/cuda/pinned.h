// Pinned host memory for the copies of one call, borrowed from a pool.
#pragma once

#include <cstddef>

#include "cuda/driver.h"

namespace jaxsplice::cuda {

// Copies out of the memory may still be queued when it goes back to the pool. The next borrower's
// stream is put behind them, so it must wait for its stream before the host touches the memory.
class Pinned {
 public:
  Pinned(size_t bytes, int device, Stream stream);
  Pinned(const Pinned&) = delete;
  ~Pinned();

  char* data() const { return block_.data; }

  struct Block {
    char* data;
    size_t size;
    int device;
    Event last_use;
  };

 private:
  Block block_;
  Stream stream_;
};

}  // namespace jaxsplice::cuda
