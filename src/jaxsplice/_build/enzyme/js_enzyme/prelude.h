// Read first in every C++ file that Enzyme sees. It replaces the parts of jaxsplice.h that Enzyme
// cannot follow: js::Context and js::stop_gradient.
#ifndef JAXSPLICE_ENZYME_PRELUDE_H_
#define JAXSPLICE_ENZYME_PRELUDE_H_

#define Context ThreadedContext
#include <jaxsplice/context.h>
#undef Context
#define JAXSPLICE_STOP_GRADIENT_H_

// Enzyme's reverse pass takes the two sides of a memmove not to overlap. So the standard library's
// copies are made loops. They also show Enzyme the type of what is copied.
template <class Element,
          class = std::enable_if_t<!std::is_integral_v<Element> && !std::is_void_v<Element>>>
void* js_enzyme_move(Element* to, const Element* from, size_t bytes) {
  const size_t count = bytes / sizeof(Element);
  const bool is_upward = to > from;
  for (size_t done = 0; done < count; ++done) {
    const size_t i = is_upward ? count - 1 - done : done;
    if constexpr (std::is_scalar_v<Element>) {
      to[i] = from[i];
    } else {
      __builtin_memcpy(static_cast<void*>(to + i), from + i, sizeof(Element));
    }
  }
  return to;
}
inline void* js_enzyme_move(void* to, const void* from, size_t bytes) {
  return __builtin_memmove(to, from, bytes);
}
#define __builtin_memmove js_enzyme_move

#include <vector>

#include "support.h"

// These return their argument, but no optimiser may know that until Enzyme has run. So ir.py adds
// their definitions afterwards.
extern "C" __attribute__((const)) double js_enzyme_stop_double(double) noexcept;
extern "C" __attribute__((const)) float js_enzyme_stop_float(float) noexcept;

// An empty vector holds a null pointer, which hides from LLVM that two vectors never overlap.
// Enzyme then saves far more values than it needs. These allocate even when they are empty.
#ifdef __GLIBCXX__
template <>
_GLIBCXX20_CONSTEXPR inline float* std::_Vector_base<float, std::allocator<float>>::_M_allocate(
    size_t count) {
  return std::allocator<float>().allocate(count);
}
template <>
_GLIBCXX20_CONSTEXPR inline double* std::_Vector_base<double, std::allocator<double>>::_M_allocate(
    size_t count) {
  return std::allocator<double>().allocate(count);
}
#endif

namespace js {
namespace enzyme {

template <class Number, class = void>
inline constexpr bool kIsComplex = false;
template <class Number>
inline constexpr bool kIsComplex<Number, decltype(void(std::declval<Number&>().imag(
                                             typename Number::value_type())))> = true;

inline double stopped(double value) { return js_enzyme_stop_double(value); }
inline float stopped(float value) { return js_enzyme_stop_float(value); }

}  // namespace enzyme

template <class Plain>
constexpr Plain stop_gradient(const Plain& value) {
  if constexpr (enzyme::kIsComplex<Plain>) {
    return {js::stop_gradient(value.real()), js::stop_gradient(value.imag())};
  } else if constexpr (std::is_same_v<Plain, float> || std::is_same_v<Plain, double>) {
    return __builtin_is_constant_evaluated() ? value : enzyme::stopped(value);
  } else {
    static_assert(std::is_integral_v<Plain>,
                  "js::stop_gradient takes one float, double or std::complex of those");
    return value;
  }
}

class Context : private ThreadedContext {
 public:
  using ThreadedContext::stream;
  using ThreadedContext::ThreadedContext;

  template <class Body>
  void parallel_for(int64_t count, Body&& body) const {
    parallel_for(count, 0, body);
  }

  template <class Body>
  void parallel_for(int64_t count, int64_t grain, Body&& body) const {
    if constexpr (std::is_invocable_v<Body&, int64_t, int64_t>) {
      const int64_t step = grain > 0 && grain < count ? grain : count;
      for (int64_t begin = 0; begin < count; begin += step) {
        body(int64_t{begin}, count - begin < step ? count : begin + step);
      }
    } else {
      for (int64_t i = 0; i < count; ++i) body(int64_t{i});
    }
  }

  // It lasts to the end of the item, as the reverse pass reads it.
  void* scratch(size_t bytes) const { return js_enzyme_scratch(bytes); }

  template <class Element>
  Element* scratch(int64_t count) const {
    if (count < 0 || static_cast<size_t>(count) > PTRDIFF_MAX / sizeof(Element)) {
      throw Error("cannot take scratch for %lld elements", static_cast<long long>(count));
    }
    return static_cast<Element*>(scratch(static_cast<size_t>(count) * sizeof(Element)));
  }

  int threads() const { return 1; }
  int device() const { return js_enzyme_device(); }
};

}  // namespace js

#endif  // JAXSPLICE_ENZYME_PRELUDE_H_
