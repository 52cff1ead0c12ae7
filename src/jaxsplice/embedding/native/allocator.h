// Keeps glibc from unmapping a large step's working memory after every call.
//
// XLA allocates a program's temporaries as one block for each call. glibc learns to recycle a block
// of up to 32 MiB, but maps a larger one afresh each time, and the page faults then cost twice as
// much as a training step. The block holds the rows of every lookup of every table, so their sizes
// are added up as they run: a trace does not show how often vmap or a cached function repeats one.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "pages.h"

namespace embedding {

// The most bytes of rows that one table has given or taken at once: in a call, or in a step.
class Appetite {
 public:
  ~Appetite() { total_ -= most_; }

  void read([[maybe_unused]] void* rows, size_t bytes) {
    reach(bytes);
#ifdef MADV_HUGEPAGE
    // No setting always recycles a block that nearly fills a thread's heap, but large pages fault
    // seldom. The range is rounded outwards, as only a whole one can be advised before it is used.
    if (total_ < kThreadHeap / 2 || bytes < 1 << 18) return;
    const uintptr_t address = uintptr_t(rows), begin = address & -kHugePage;
    const uintptr_t end = (address + bytes + kHugePage - 1) & -kHugePage;
    madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
  }
  void accumulate(size_t bytes) { reach(in_step_ += bytes); }
  void end_step() { in_step_ = 0; }

 private:
  // The heap of one thread. It is unmapped once empty, unless the padding is as large.
  static constexpr size_t kThreadHeap = 1 << 26;

  void reach(size_t bytes) {
    for (size_t most = most_; most < bytes;) {
      if (most_.compare_exchange_weak(most, bytes)) return tune(total_ += bytes - most);
    }
  }

  // Lets malloc recycle blocks of a few times `bytes`, unless the user has tuned it.
  static void tune([[maybe_unused]] size_t bytes) {
#ifdef __GLIBC__
    static size_t threshold = 1 << 25;
    static std::mutex mutex;
    const std::lock_guard lock(mutex);
    const size_t wanted = std::min<size_t>(4 * bytes, 1 << 29);
    if (wanted <= threshold) return;
    threshold = wanted;
    const char* tunables = std::getenv("GLIBC_TUNABLES");
    if (tunables && std::strstr(tunables, "glibc.malloc")) return;
    for (auto name : {"MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_TOP_PAD_"}) {
      if (std::getenv(name)) return;
    }
    // Older versions of glibc refuse, and setting the others would then only do harm.
    if (!mallopt(M_MMAP_THRESHOLD, wanted)) return;
    mallopt(M_TRIM_THRESHOLD, 2 * wanted);
    mallopt(M_TOP_PAD, kThreadHeap);
#endif
  }

  static inline std::atomic<size_t> total_{0};  // Of all tables.
  std::atomic<size_t> most_{0};
  size_t in_step_ = 0;
};

}  // namespace embedding
