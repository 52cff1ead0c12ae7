// The tables of one call. A method of the first is given the handles of all, and locks the rest.
#pragma once

#include <vector>

#include "table.h"

namespace embedding {

using Handles = js::In<uint32_t, 2>;  // Empty if there is only the one table.
using Numbers = js::In<int64_t, 1>;
// Under vmap a write needs an argument that takes the batch. With it, the write still runs once.
using Lanes = js::In<uint32_t, 1>;

// `T` is const for a read.
template <class T>
class Tables {
 public:
  Tables(T& first, js::Context& context, Handles handles) : all_{&first} {
    if (const int64_t count = handles.shape(0); count > 1) {
      void** selves = context.scratch<void*>(count);
      js::detail::lock_objects(context, handles.data(), count, selves);
      all_.resize(count);
      for (int64_t k = 0; k < count; ++k) all_[k] = static_cast<T*>(selves[k]);
    }
    distinct_.reserve(all_.size());
    for (T* table : all_) {
      if (std::find(begin(), end(), table) == end()) distinct_.push_back(table);
    }
  }

  // By its place among the handles. A traced handle does not tell its width, so that is checked.
  T& at(size_t index, int64_t dim) const {
    T& table = *all_.at(index);
    if (dim && table.store.dim != dim) throw std::logic_error("a handle names another table");
    return table;
  }

  // These see each table once, though two handles may name it.
  auto begin() const { return distinct_.begin(); }
  auto end() const { return distinct_.end(); }
  size_t size() const { return distinct_.size(); }
  T& operator[](size_t k) const { return *distinct_[k]; }

 private:
  std::vector<T*> all_, distinct_;
};

// Whether a part of some work should keep to one thread, as the others have parts of their own.
// Loops within loops would wake more threads than there are cores.
inline bool is_alone(js::Context& context, int64_t part, int64_t work) {
  return part * 2 * context.threads() <= work;
}

// Calls `body(i)` for each of `count` parts of some work, on several threads if there is enough.
template <class Body>
void spread(js::Context& context, int64_t count, int64_t work, Body body) {
  context.parallel_for(count, work < Table::kTask ? count : 1, body);
}

}  // namespace embedding
