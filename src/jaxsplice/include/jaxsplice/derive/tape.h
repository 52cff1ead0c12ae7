// Reverse mode: numbers that record each operation on a tape, which is then read backwards.
#ifndef JAXSPLICE_DERIVE_TAPE_H_
#define JAXSPLICE_DERIVE_TAPE_H_

#include "../abi.h"
#include "dual.h"

namespace js::derive {

template <class Value>
class Tape;

// The Carry of a number on a tape.
template <class Value>
struct Recorded {
  JS_INLINE static constexpr Recorded sum(Recorded a, Recorded b) {
    return __builtin_is_constant_evaluated() ? a : Tape<Value>::sum(a, b);
  }
  JS_INLINE static constexpr Recorded difference(Recorded a, Recorded b) {
    return __builtin_is_constant_evaluated() ? a : Tape<Value>::difference(a, b);
  }
  template <class Slope>
  JS_INLINE static constexpr Recorded scaled(const Slope& p, Recorded a) {
    return __builtin_is_constant_evaluated() ? a : Tape<Value>::scaled(slope_of(p), a);
  }
  template <class First, class Second>
  JS_INLINE static constexpr Recorded combined(const First& p, Recorded a, const Second& q,
                                               Recorded b) {
    if (__builtin_is_constant_evaluated()) return a;
    return Tape<Value>::combined(slope_of(p), a, slope_of(q), b);
  }
  JS_INLINE static bool moves(Recorded a) { return a.bits != 0; }

  // Counts the inputs from 1, and then the recorded operations.
  JS_INLINE uint64_t node() const { return static_cast<uint32_t>(bits); }
  // Tells which item it belongs to. A constant has 0.
  JS_INLINE uint64_t tag() const { return bits >> 32; }

  // A type of its own, so that a store of one does not make the compiler reload the user's sizes.
  enum Bits : uint64_t {} bits;
};

template <class Value>
using Taped = Number<Value, Recorded<Value>>;

template <class Value>
JS_INLINE bool is_zero(const Value& x) {
  if constexpr (kIsNumber<Value>) {
    return is_zero(x.value) && is_zero(x.carry.lanes[0]);
  } else {
    return x == 0;
  }
}

// The tape of the items in one run. Its size is much of what reverse mode costs, so an entry has
// only the slopes that are not 1 or -1. They come first, and then a Tail that says how many.
template <class Value>
class Tape {
  using Carry = Recorded<Value>;
  using Bits = typename Carry::Bits;

 public:
  explicit Tape(JsContext* context) : context_(context), pen_(pen()), outer_(pen_) {}
  Tape(const Tape&) = delete;
  ~Tape() { pen_ = outer_; }

  // Starts an item with this many inputs.
  void rewind(int64_t inputs) {
    if (++tag_ % kTagsAtOnce == 0) tag_ = __atomic_add_fetch(&tags, kTagsAtOnce, __ATOMIC_RELAXED);
    pen_ = {nullptr, nullptr, Count(uint64_t{2 * tag_ + 1} << 32 | inputs), this};
    block_ = nullptr;
    if (uint64_t(inputs) >= kMostNodes || !turn_page()) too_long();
  }

  JS_INLINE Carry input(int64_t position) const {
    return {Bits(pen_.newest().tag() << 32 | (position + 1))};
  }

  // Each records an operation, unless its operands are constants.
  JS_INLINE static Carry sum(Carry a, Carry b) {
    Pen& own = pen();
    if (own.has(a, b)) return own.write(a.node(), b.node());
    return !a.bits ? b : !b.bits ? a : kLost;
  }
  JS_INLINE static Carry difference(Carry a, Carry b) {
    Pen& own = pen();
    if (own.has(a.bits ? a : b, b)) return own.write(a.node(), b.node() | kMark);
    return !b.bits ? a : kLost;
  }
  JS_INLINE static Carry combined(const Value& p, Carry a, const Value& q, Carry b) {
    Pen& own = pen();
    if (own.has(a, b)) return own.write(a.node() | kMark, b.node(), p, q);
    return a.bits && b.bits ? kLost : scaled(a.bits ? p : q, a.bits ? a : b);
  }
  JS_INLINE static Carry scaled(const Value& p, Carry a) {
    Pen& own = pen();
    if (own.has(a, a)) return own.write(a.node() | kMark, 0, p);
    return !a.bits ? a : kLost;
  }

  // Ends the item's record. Every adjoint is then zero.
  void close() {
    if (full_) too_long();
    block_->end = pen_.next;
    const size_t count = pen_.newest().node() + 1;
    if (count > room_) {
      room_ = room_ > 0 ? 2 * count : count;  // Items differ, and the old room is not used again.
      adjoints_ = static_cast<Value*>(context_->workspace(context_, room_ * sizeof(Value)));
      if (adjoints_ == nullptr) too_long();
    }
    __builtin_memset(static_cast<void*>(adjoints_), 0, count * sizeof(Value));
  }

  JS_INLINE Value& adjoint(Carry of) const {
    if (of.bits && !pen_.has(of, of)) lost();
    return adjoints_[of.node()];
  }

  // Takes the adjoints back from the results to the inputs.
  __attribute__((noinline)) void sweep() const {
    Value* const adjoints = adjoints_;
    uint64_t node = pen_.newest().node();
    // An entry's second operand is often the entry before, and its share then stays in a register.
    Value handed = 0;
    for (const Block* block = block_; block != nullptr; block = block->earlier) {
      for (const Byte *at = block->end, *begin = block->begin(); at != begin;) {
        __builtin_prefetch(at - kAhead);
        __builtin_prefetch(adjoints + node - kAhead / 16);
        const uint64_t tail = *reinterpret_cast<const Tail*>(at -= sizeof(Tail));
        const uint32_t a = tail >> 32, b = static_cast<uint32_t>(tail);
        const Value weight = adjoints[node--] + handed;
        handed = 0;
        if (!(a & kMark)) {
          adjoints[a] += weight;
          if (b == node) {
            handed = weight;
          } else {
            adjoints[b & ~kMark] += b & kMark ? -weight : weight;
          }
        } else if (b != 0) {
          const Value* slopes = reinterpret_cast<const Value*>(at -= 2 * sizeof(Value));
          if (is_zero(weight)) continue;  // What no result depends on may have a slope of NaN.
          adjoints[a & ~kMark] += slopes[0] * weight;
          adjoints[b] += slopes[1] * weight;
        } else {
          const Value* slopes = reinterpret_cast<const Value*>(at -= sizeof(Value));
          if (!is_zero(weight)) adjoints[a & ~kMark] += slopes[0] * weight;
        }
      }
    }
    adjoints[node] += handed;
  }

 private:
  // With types of their own, stores to the tape do not make the compiler reload the user's numbers.
  enum Tail : uint64_t {};
  enum Count : uint64_t {};
  enum Byte : char {};

  struct alignas(64) Block {
    Byte* begin() const { return reinterpret_cast<Byte*>(const_cast<Block*>(this) + 1); }
    Block *earlier, *later;
    size_t bytes;
    Byte* end;  // Of what is written.
  };

  // Where a thread's tape is being written. An entry may start anywhere before `limit`.
  struct Pen {
    JS_INLINE bool has(Carry a, Carry b) const {
      return __builtin_expect(((a.bits ^ last) | (b.bits ^ last)) >> 32 == 0, true);
    }
    JS_INLINE Carry newest() const { return {Bits(last)}; }

    template <class... Slopes>
    JS_INLINE Carry write(uint64_t a, uint64_t b, const Slopes&... slopes) {
      if (__builtin_expect(next >= limit, false) && !(tape && tape->turn_page())) return kLost;
      if constexpr (sizeof...(Slopes) > 0) __builtin_prefetch(next + kAhead, 1);
      Value* at = reinterpret_cast<Value*>(next);
      ((*at++ = slopes), ...);
      Tail* const tail = reinterpret_cast<Tail*>(at);
      *tail = Tail(a << 32 | b);
      next = reinterpret_cast<Byte*>(tail + 1);
      last = Count(last + 1);
      return newest();
    }

    Byte *next = nullptr, *limit = nullptr;
    Count last = Count(uint64_t{2} << 32);  // The bits of a Carry. An item's tag is odd.
    Tape* tape = nullptr;
  };

  // On the first node, that the entry has slopes. Otherwise, on the second, that it is subtracted.
  static constexpr uint32_t kMark = 1u << 31;
  static constexpr size_t kLongestEntry = 2 * sizeof(Value) + sizeof(Tail);
  static constexpr size_t kFirstBlock = 64 << 10, kLargestBlock = 16 << 20;
  static constexpr uint64_t kMostNodes = kMark - kLargestBlock / sizeof(Tail);
  // What an operation gives if it cannot be recorded, as do all that follow from it. An operator
  // must not throw, since its caller may be noexcept.
  static constexpr Carry kLost{Bits(uint64_t{4} << 32)};
  static constexpr size_t kAhead = 2048;  // Bytes to prefetch.
  static constexpr uint32_t kTagsAtOnce = 256;
  static inline uint32_t tags = 0;

  // In a shared library each use of a thread_local is a call. This one can leave a loop.
  __attribute__((const, noinline)) static Pen& pen() noexcept {
    static thread_local Pen own;
    return own;
  }

  // Not `cold`: each item starts with it, and GCC would compile all that follows for size.
  __attribute__((noinline)) bool turn_page() noexcept {
    if (block_ != nullptr) block_->end = pen_.next;
    Block*& next = block_ ? block_->later : first_;
    if (next == nullptr && !full_) next = new_block();
    full_ = next == nullptr || pen_.newest().node() >= kMostNodes;
    if (full_) return false;
    block_ = next;
    pen_.next = block_->begin();
    pen_.limit = reinterpret_cast<Byte*>(block_) + block_->bytes - kLongestEntry;
    return true;
  }

  Block* new_block() {
    const size_t wanted = block_ ? 4 * block_->bytes : kFirstBlock;
    const size_t bytes = wanted < kLargestBlock ? wanted : kLargestBlock;
    Block* const block = static_cast<Block*>(context_->workspace(context_, bytes));
    if (block != nullptr) *block = {block_, nullptr, bytes, nullptr}, bytes_ += bytes;
    return block;
  }

  [[noreturn]] __attribute__((noinline, cold)) void too_long() const {
    throw Error(
        "the tape of its reverse derivative would exhaust memory, and had reached %zu MiB. Build "
        "it with derive=\"enzyme\", which stores far less, or split the work into several calls",
        bytes_ >> 20);
  }

  [[noreturn]] __attribute__((noinline, cold)) static void lost() {
    throw Error("%s",
                "its reverse derivative met a T that was never set, or comes from another thread "
                "or an earlier call. Use js::Context's parallel_for for threads, and keep no T in "
                "a static");
  }

  JsContext* context_;
  Pen& pen_;
  const Pen outer_;
  uint32_t tag_ = kTagsAtOnce - 1;
  Block *first_ = nullptr, *block_ = nullptr;
  Value* adjoints_ = nullptr;
  size_t room_ = 0, bytes_ = 0;
  bool full_ = false;
};

}  // namespace js::derive

#endif  // JAXSPLICE_DERIVE_TAPE_H_
