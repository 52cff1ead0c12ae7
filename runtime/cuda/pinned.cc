#include "cuda/pinned.h"

#include <algorithm>
#include <mutex>
#include <vector>

namespace jaxsplice::cuda {
namespace {

constexpr size_t kSmallestBlock = 64 << 10;

// Blocks are never freed: that waits for the whole device, which can deadlock with a collective.
// Each new one is at least twice those that were too small, which bounds the waste.
struct Pool {
  std::mutex mutex;
  std::vector<Pinned::Block> idle;  // The smallest first.
};

Pool& pool() {
  static auto* pool = new Pool;  // Never destroyed: XLA's threads outlive static objects.
  return *pool;
}

Pinned::Block take(size_t bytes, int device) {
  size_t size = std::max(bytes, kSmallestBlock);
  {
    std::lock_guard lock(pool().mutex);
    auto& idle = pool().idle;
    for (auto it = idle.begin(); it != idle.end(); ++it) {
      const Pinned::Block block = *it;
      if (block.device != device) continue;
      if (block.size >= bytes) {
        idle.erase(it);
        return block;
      }
      size = std::max(size, 2 * block.size);
    }
  }
  char* data = static_cast<char*>(allocate_pinned(size));
  return {data, size, device, create_event()};
}

}  // namespace

Pinned::Pinned(size_t bytes, int device, Stream stream)
    : block_(take(bytes, device)), stream_(stream) {
  queue_behind(block_.last_use, stream);
}

Pinned::~Pinned() {
  try {
    record(block_.last_use, stream_);
    std::lock_guard lock(pool().mutex);
    auto& idle = pool().idle;
    const auto larger = [&](const Block& other) { return other.size >= block_.size; };
    idle.insert(std::find_if(idle.begin(), idle.end(), larger), block_);
  } catch (...) {
    // A broken stream may still be using the block, so it is not lent again.
  }
}

}  // namespace jaxsplice::cuda
