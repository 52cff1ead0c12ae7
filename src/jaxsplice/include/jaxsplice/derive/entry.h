// A derivative's entry point on the CPU. Its items go through the same loops as any kernel's.
#ifndef JAXSPLICE_DERIVE_ENTRY_H_
#define JAXSPLICE_DERIVE_ENTRY_H_

// A local array of Numbers is many times the size that the user gave it. The flags set this limit.
#ifdef __clang__
#pragma clang diagnostic error "-Wframe-larger-than="
#elif defined(__APPLE__)
#pragma GCC diagnostic error "-Wframe-larger-than=262144"
#else
#pragma GCC diagnostic error "-Wframe-larger-than=4194304"
#endif

#include "../loop.h"
#include "complex.h"
#include "eigen.h"
#include "mixed.h"
#include "passes.h"
#include "rooms.h"
#include "special.h"
#include "tape.h"

namespace js::derive {

// The first parameter of each derivative: the call's context, and its tape if it has one.
struct Site {
  JsContext* context;
  void* tape;
};

struct AtSite : detail::Constant<Site> {
  static Site open(const JsCall& call) { return {call.context, call.data}; }
};

// What is known of the user's function, once its arguments are Numbers.
template <bool Plain, bool Noexcept>
struct Called {
  static constexpr bool kPlain = Plain, kNoexcept = Noexcept;
};

template <class Callee, class... Arguments>
__attribute__((always_inline)) inline auto invoke(const Site& site, Arguments&... arguments) {
  if constexpr (detail::kCallable<Callee, Arguments&...>) {
    Callee::js_invoke(arguments...);
    return Called<true, noexcept(Callee::js_invoke(arguments...))>();
  } else if constexpr (detail::kCallable<Callee, Context&, Arguments&...>) {
    const detail::ScratchScope scope(site.context);
    Context context(site.context);
    Callee::js_invoke(context, arguments...);
    scope.release();
    return Called<false, noexcept(Callee::js_invoke(context, arguments...))>();
  } else {
    static_assert(sizeof(Callee) == 0, "the function is not a template on its numbers");
    return Called<true, false>();
  }
}

// A tape has one writer, so this runs a parallel loop on the calling thread. It reports as many
// threads as the value's kernel saw, so that the function divides its work in the same way.
struct SerialContext : JsContext {
  explicit SerialContext(JsContext* real) : JsContext(*real), real(real) {
    fail = [](JsContext* self, const char* type, const char* message) {
      of(self)->fail(of(self), type, message);
    };
    parallel_for = [](JsContext* self, int64_t count, int64_t grain, JsRange body, void* closure) {
      const int64_t step = grain > 0 ? grain : count;
      for (int64_t begin = 0; begin < count; begin += step) {
        const size_t mark = self->scratch_mark(self);
        const int status = body(closure, begin, count - begin < step ? count : begin + step);
        self->scratch_release(self, mark);
        if (status != 0) return status;
      }
      return 0;
    };
    threads = [](JsContext* self) { return of(self)->threads(of(self)); };
    scratch = [](JsContext* self, size_t bytes) { return of(self)->scratch(of(self), bytes); };
    scratch_mark = [](JsContext* self) { return of(self)->scratch_mark(of(self)); };
    scratch_release = [](JsContext* self, size_t mark) {
      of(self)->scratch_release(of(self), mark);
    };
    device = [](JsContext* self) { return of(self)->device(of(self)); };
    workspace = [](JsContext* self, size_t bytes) { return of(self)->workspace(of(self), bytes); };
  }

  static JsContext* of(JsContext* self) { return static_cast<SerialContext*>(self)->real; }
  JsContext* real;
};

template <class Param, class = void>
inline constexpr bool kBorrows = false;
template <class Param>
inline constexpr bool kBorrows<Param, std::void_t<typename Param::Room>> = true;

// `Body` is the glue's function of the Params. `Tape` is void if it needs none.
template <class Body, class Tape, class... Params>
struct Entry {
  using Known = decltype(Body::js_invoke(Site(), std::declval<typename Params::Passed>()...));
  static constexpr bool kBorrowsAny = (kBorrows<Params> || ...);
  static constexpr bool matches = true, kPlain = Known::kPlain;
  static constexpr bool kNoexcept = Known::kNoexcept && !kBorrowsAny && std::is_void_v<Tape>;

  __attribute__((always_inline)) static int call(const JsCall& call) {
    const size_t mark = kBorrowsAny ? call.context->scratch_mark(call.context) : 0;
    int status;
    if constexpr (std::is_void_v<Tape>) {
      status = detail::run<Body, AtSite, Params...>(call);
    } else {
      SerialContext context(call.context);
      Tape tape(call.context);
      const JsCall taped{&context, call.arrays, call.statics, call.count, nullptr, &tape};
      // A jump to the entry point's guard would leave the thread writing to this tape.
      status = detail::guarded(&context, detail::current_title(),
                               [&] { return detail::run<Body, AtSite, Params...>(taped); });
    }
    if (kBorrowsAny) call.context->scratch_release(call.context, mark);
    return status;
  }
};

}  // namespace js::derive

#endif  // JAXSPLICE_DERIVE_ENTRY_H_
