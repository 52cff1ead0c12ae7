// What the devices have sent one shard of a write. The table changes only once all of it is here.
#pragma once

#include "write.h"

namespace embedding {

class Inbox {
 public:
  // The write has `span` ids on all shards, each with `width` floats.
  void open(uint64_t span, int64_t width) {
    if (span > kMaxIds) throw std::length_error("one write takes at most 2^31 - 1 ids");
    size_ = 0, span_ = span, width_ = width, open_ = true;
  }

  void add(uint64_t key, Share share, const float* row) {
    require_open();
    keys_.reserve(size_ + 1), shares_.reserve(size_ + 1), rows_.reserve((size_ + 1) * width_);
    keys_[size_] = key, shares_[size_] = share;
    copy_row(rows_.data() + size_++ * width_, row, width_);
  }

  Write write() const {
    require_open();
    const Words ids{reinterpret_cast<const uint32_t*>(keys_.data())};
    return {ids, size_, {rows_.data(), width_}, span_, shares_.data()};
  }

  void close() {
    open_ = false;
    // A bulk load is not repeated, so its working memory is not worth keeping.
    if (size_ > 1 << 17) keys_.free(), shares_.free(), rows_.free();
  }

  size_t bytes() const { return keys_.bytes() + shares_.bytes() + rows_.bytes(); }

 private:
  void require_open() const {
    if (!open_) throw std::logic_error("two threads wrote to a sharded table at once");
  }

  Buffer<uint64_t> keys_;
  Buffer<Share> shares_;
  Buffer<float> rows_;
  int64_t size_ = 0, width_ = 0;
  uint64_t span_ = 0;
  bool open_ = false;
};

}  // namespace embedding
