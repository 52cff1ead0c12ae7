// An array of run-time length that stays on the stack when it is short, so that a small call
// allocates nothing.
#pragma once

#include <cstddef>
#include <memory>

namespace jaxsplice {

template <class T, size_t kInline>
class Small {
 public:
  explicit Small(size_t size) : heap_(size > kInline ? new T[size] : nullptr) {
    data_ = heap_ ? heap_.get() : inline_;
  }
  Small(const Small&) = delete;
  Small& operator=(const Small&) = delete;

  T* data() { return data_; }
  const T* data() const { return data_; }
  T& operator[](size_t i) { return data_[i]; }
  const T& operator[](size_t i) const { return data_[i]; }

 private:
  T inline_[kInline];
  std::unique_ptr<T[]> heap_;
  T* data_;
};

}  // namespace jaxsplice
