// The macros, the exception and the cast that the other headers share.
#ifndef JAXSPLICE_BASE_H_
#define JAXSPLICE_BASE_H_

#include <stddef.h>
#include <stdint.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <type_traits>

// Marks a function that runs on the GPU as well as on the CPU.
#ifdef __CUDACC__
#define JS_KERNEL __host__ __device__
#else
#define JS_KERNEL
#endif

// Marks a launcher that queues the same work whenever its buffers are the same, and neither waits
// nor allocates. XLA may then record its launches once and replay them.
#define JS_CAPTURABLE

#define JS_INLINE JS_KERNEL inline __attribute__((always_inline))

// Leaves a note in the library's file, unless the compiler removes this statement as unreachable.
#ifdef __APPLE__
#define JS_NOTE(text)                                           \
  __asm__ volatile(                                             \
      ".pushsection __TEXT,__jaxsplice,regular,no_dead_strip\n" \
      ".ascii \"<jaxsplice " text ">\"\n.popsection")
#else
#define JS_NOTE(text) \
  __asm__ volatile(".pushsection .jaxsplice\n.ascii \"<jaxsplice " text ">\"\n.popsection")
#endif

// A kernel with no "entry" note is taken to be able to fail, as any is with bounds checks.
#ifdef JS_DEBUG
#define JS_NOTE_ENTRY(symbol)
#else
#define JS_NOTE_ENTRY(symbol) JS_NOTE("entry " #symbol)
#endif

// For code that every library has and that hardly runs. Optimising it would slow each build,
// and so would a copy of a function for each of its callers.
#if defined(__clang__) || defined(__CUDACC__)
#define JS_SELDOM __attribute__((cold, noinline))
#define JS_ONE_COPY __attribute__((noinline))
#else
#define JS_SELDOM __attribute__((cold, noinline, optimize("O0")))
#define JS_ONE_COPY __attribute__((noinline, noclone))
#endif

// For what each library needs its own of, whatever -fvisibility says.
#define JS_UNSHARED __attribute__((visibility("hidden")))

// A C function's name as the linker has it.
#ifdef __APPLE__
#define JS_C_SYMBOL(name) __asm__("_" name)
#else
#define JS_C_SYMBOL(name) __asm__(name)
#endif

static_assert(sizeof(float) == 4 && sizeof(int64_t) == 8, "a macro has changed a basic type");

namespace js {
namespace detail {

template <class To, class From>
JS_INLINE To bit_cast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof(to));
  return to;
}

}  // namespace detail

// What these headers throw. It holds its own text, since <stdexcept> is slow to compile.
class Error : public std::exception {
 public:
  template <class... Values>
  explicit Error(const char* format, Values... values) {
    __builtin_snprintf(text_, sizeof(text_), format, values...);
  }
  const char* what() const noexcept override { return text_; }

 private:
  char text_[256];
};

}  // namespace js

#endif  // JAXSPLICE_BASE_H_
