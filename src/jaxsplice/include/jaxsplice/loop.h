// The batch loop, compiled next to the kernel so that the two are optimised as one.
#ifndef JAXSPLICE_LOOP_H_
#define JAXSPLICE_LOOP_H_

#include "math/functions.h"
// That comes first, as libc++'s <utility> includes <cmath>.
#include "context.h"
#include "failure.h"
#include "match.h"
#include "parameters.h"
#include "returns.h"

// GCC keeps to half of an AVX-512 register unless asked. A long loop of scalars gains from it all.
#if defined(JS_WIDE_LANES) && defined(__AVX512F__) && !defined(__clang__)
#define JS_LANE_WIDTH __attribute__((target("prefer-vector-width=512")))
#else
#define JS_LANE_WIDTH
#endif

namespace js::detail {

struct UsesContext {
  using Passed = Context&;
  using Cursor = JsContext*;
  static JsContext* open(const JsCall& call) { return call.context; }
  static Held<Context> at(JsContext* raw, int64_t) { return {Context(raw)}; }
};

// The guard is told each item's index, which it thus has even after a jump.
template <class Callee, class... Params>
__attribute__((always_inline)) inline void visit_items(const JsCall& call, Item& item,
                                                       const typename Params::Cursor... cursors) {
  const int64_t count = call.count;
  if constexpr ((std::is_same_v<Params, UsesContext> || ...)) {
    const ScratchScope scope(call.context);
    for (int64_t i = 0; i < count; ++i) {
      item = static_cast<Item>(i);
      Callee::js_invoke(Params::at(cursors, i).get()...);
      scope.release();
    }
  } else {
    for (int64_t i = 0; i < count; ++i) {
      item = static_cast<Item>(i);
      Callee::js_invoke(Params::at(cursors, i).get()...);
    }
  }
}

// The index of a loop of scalars. It stays in a register, and is added to `done` when the loop ends
// or throws. A jump loses it, but a store for each item could keep the loop from vectorising.
struct Counter {
  __attribute__((always_inline)) ~Counter() { done += i; }
  int64_t& done;
  int64_t i = 0;
};

// Clang decides whether a function can throw before it simplifies it, so each loop is simplified
// in a function like this one, and then inlined.
template <class Callee, class... Params>
__attribute__((always_inline)) inline void visit_lanes(int64_t count, int64_t& done,
                                                       typename Params::Lane... lanes) {
  for (Counter at{done}; at.i < count; ++at.i) {
    Callee::js_invoke(Params::at(lanes, at.i).get()...);
  }
}

// Where a parameter's array starts, and its cursor with that start taken from elsewhere.
template <class Param, class = void>
struct Start {
  using Pointer = std::nullptr_t;
  static Pointer of(const JsCall&) { return nullptr; }
  static auto open(const JsCall& call, Pointer) { return Param::open(call); }
};

template <class Param>
struct Start<Param, decltype(void(Param::kIndex))> {
  using Pointer = void* __restrict;
  static void* of(const JsCall& call) { return call.arrays[Param::kIndex].data; }
  __attribute__((always_inline)) static auto open(const JsCall& call, void* data) {
    JsArray array = call.arrays[Param::kIndex];
    array.data = data;
    return Param::open(array);
  }
};

// Both loops are functions of their own because only parameters are reliably `restrict`, which lets
// a kernel that sums into an Out keep the sum in a register.
template <class Callee, class... Params>
__attribute__((noinline)) void each_item(const JsCall& call, Item& item,
                                         typename Start<Params>::Pointer... starts) {
  detail::visit_items<Callee, Params...>(call, item, Start<Params>::open(call, starts)...);
}

// The loop for scalars, which vectorises. A pragma would do too, but would also promise that the
// kernel has no state, which may be false.
template <class Callee, class... Params>
JS_LANE_WIDTH __attribute__((noinline, flatten)) void each_lane(int64_t count, int64_t& done,
                                                                typename Params::Lane... lanes) {
  detail::visit_lanes<Callee, Params...>(count, done, lanes...);
}

// Feeds one parameter to each_lane, a block at a time.
template <class Cursor, int64_t Block>
struct Feed {
  Feed(const Cursor& value, int64_t) : value(value) {}
  bool repeats() const { return false; }
  Cursor from(int64_t) const { return value; }
  Cursor value;
};

template <class Type, int64_t Block>
struct Feed<Strided<Type>, Block> {
  Feed(const Strided<Type>& cursor, int64_t) : data(cursor.data) {}
  bool repeats() const { return false; }
  Type* from(int64_t begin) const { return data + begin; }
  Type* data;
};

// A broadcast argument is repeated over one block, so that every mix of broadcast and batched
// arguments shares one loop.
template <class Type, int64_t Block>
struct Feed<Strided<const Type>, Block> {
  Feed(const Strided<const Type>& cursor, int64_t count) : data(cursor.data), step(cursor.step) {
    if (step == 0 && count > 1) data = repeat(*data, count < Block ? count : Block, block);
  }
  bool repeats() const { return step == 0; }
  const Type* from(int64_t begin) const { return data + begin * step; }

  __attribute__((noinline)) static Type* repeat(Type value, int64_t count, Type* block) noexcept {
    for (int64_t i = 0; i < count; ++i) block[i] = value;
    return block;
  }

  const Type* data;
  int64_t step;
  union {
    alignas(64) Type block[Block];
  };
};

template <class Callee, int64_t Block, class... Params>
void each_block(int64_t count, int64_t& done,
                const Feed<typename Params::Cursor, Block>&... feeds) {
  const int64_t block = (feeds.repeats() || ...) ? Block : count;
  for (int64_t begin = 0; begin < count; begin += block) {
    detail::each_lane<Callee, Params...>(count - begin < block ? count - begin : block, done,
                                         feeds.from(begin)...);
  }
}

template <class Param, class = void>
inline constexpr bool kHasLane = false;
template <class Param>
inline constexpr bool kHasLane<Param, decltype(void(Param::kSplatBytes))> = true;

// Runs a call's items, under a guard. It has a handler of its own and is inlined, so that the entry
// point can see whether anything is ever caught.
template <class Callee, class... Params>
__attribute__((always_inline)) inline int run(const JsCall& call) noexcept {
  constexpr bool kInLanes = (kHasLane<Params> && ...);
  int64_t done = 0;
  try {
    if constexpr (kInLanes) {
      // The repeated blocks share the stack and the first-level cache.
      constexpr size_t kBytes = (Params::kSplatBytes + ... + 0);
      constexpr int64_t kBlock = kBytes <= 32 ? 512 : kBytes <= 128 ? 128 : 32;
      detail::each_block<Callee, kBlock, Params...>(call.count, done,
                                                    {Params::open(call), call.count}...);
    } else {
      detail::each_item<Callee, Params...>(call, thread_state.escape->item,
                                           Start<Params>::of(call)...);
    }
    return 0;
  } catch (...) {
    report(call.context);
    return failure_at(kInLanes ? static_cast<Item>(done) : thread_state.escape->item);
  }
}

template <class Void, class Callee, class... Params>
inline constexpr bool kDeclaredNoexcept = false;
template <class Callee, class... Params>
inline constexpr bool kDeclaredNoexcept<
    std::enable_if_t<noexcept(Callee::js_invoke(std::declval<typename Params::Passed>()...))>,
    Callee, Params...> = true;

// A function with the parameters Params, after an optional js::Context&.
template <class Callee, class... Params>
struct Function {
  static constexpr bool kPlain = fits<Callee, typename Params::Passed...>();

  // Trying another library's template with more arguments may be an error, so that comes second.
  static constexpr bool fits_either_way() {
    if constexpr (kPlain) {
      return true;
    } else {
      return fits<Callee, Context&, typename Params::Passed...>();
    }
  }
  static constexpr bool matches = fits_either_way();

  static constexpr bool declares_noexcept() {
    if constexpr (kPlain) {
      return kDeclaredNoexcept<void, Callee, Params...>;
    } else {
      return kDeclaredNoexcept<void, Callee, UsesContext, Params...>;
    }
  }
  static constexpr bool kNoexcept = declares_noexcept();

  __attribute__((always_inline)) static int call(const JsCall& call) {
    if constexpr (kPlain) return detail::run<Callee, Params...>(call);
    if constexpr (!kPlain && matches) return detail::run<Callee, UsesContext, Params...>(call);
    return 1;
  }
};

}  // namespace js::detail

#endif  // JAXSPLICE_LOOP_H_
