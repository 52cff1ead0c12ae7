// Makes long runs of a batch whose arrays do not all have the same axes.
#pragma once

#include <memory>
#include <vector>

#include "core/batch.h"
#include "core/scratch.h"

namespace jaxsplice {

// A tile is as many items as fit the cache: the innermost axes whole, and some rows of the next. An
// argument that has only some of those axes is copied out to them all, a tile at a time.
//
// That serves two cases. A kernel of scalars would otherwise be called for every few items. And a
// function with `...` needs contiguous views, also of an argument that its batch shares.
class Tiles {
 public:
  // Null if the batch has no use for tiles.
  static std::unique_ptr<Tiles> of(const Call& call, const Batch& batch);
  Tiles(const Call& call, int64_t most_items, int64_t span);

  // What threads divide among them: items, or with `...` whole tiles.
  int64_t units() const;

  // The copies that are the same in every tile, in the calling thread's scratch.
  class Shared {
   public:
    Shared(const Tiles& tiles, const Call& call);
    char* operator[](size_t k) const { return copies_[k]; }

   private:
    scratch::Scope scope_;
    Small<char*, 8> copies_;
  };

  // As Batch::for_runs, over units.
  template <class Body>
  bool for_runs(const Call& call, const Shared& shared, int64_t begin, int64_t end,
                Body&& body) const {
    Cursor cursor(*this, call, shared);
    for (int64_t length; begin < end; begin += length) {
      length = std::min(cursor.seek(begin), end - begin);
      if (!body(cursor.arrays(), length)) return false;
    }
    return true;
  }

 private:
  enum class Source { kItself, kSharedCopy, kOwnCopy };

  struct Array {
    Source source;
    bool has_batch;  // Whether it differs between the items of a tile, or is declared with `...`.
    int64_t bytes;   // Of one item.
    std::vector<int64_t>
        lines;  // Where in a tile each line of the innermost axis starts, in bytes.
  };

  // One thread's place in the batch, with the copies that differ between tiles.
  class Cursor {
   public:
    Cursor(const Tiles& tiles, const Call& call, const Shared& shared);
    // Returns how many units from there on are in the same tile.
    int64_t seek(int64_t unit);
    JsArray* arrays() { return arrays_.data(); }

   private:
    struct Copy {
      char* data;
      const void* origin;  // What it holds, so that a tile like the last is not copied again.
      int64_t items;
    };

    const Tiles& tiles_;
    const Call& call_;
    scratch::Scope scope_;
    Batch::Arrays arrays_;
    Small<Copy, 8> copies_;
    std::vector<int64_t> shapes_;
  };

  Array describe(size_t k, const ArraySpec& spec) const;
  char* allocate(size_t k) const;
  void fill(size_t k, const void* origin, int64_t items, char* copy) const;

  Batch items_;
  bool takes_batch_;
  size_t depth_ = 0;      // The axis that tiles divide.
  int64_t tile_, sheet_;  // The items in a full tile, and in the axes up to and with `depth_`.
  std::vector<Array> arrays_;
};

}  // namespace jaxsplice
