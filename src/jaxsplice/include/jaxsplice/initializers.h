// Runs the initializers of a library's globals under a guard, as a throw that reached the
// system's loader would end the process. Exactly one file of a library includes this.
//
// After linking, jaxsplice edits the library so that the loader calls `run` in place of the
// initializers. They thus still run as the library is loaded, by whichever program loads it.
// On macOS a library is signed, and is left as it is. A child process tries to load it first.
#ifndef JAXSPLICE_INITIALIZERS_H_
#define JAXSPLICE_INITIALIZERS_H_

#include "failure.h"

namespace js::detail {

using Initializer = void (*)(int, char**, char**);

struct Initializers {
  Initializer run;
  uint64_t offset;    // From this object to the list that the linker made. Set in the file.
  uint64_t count;     // Likewise.
  uint64_t may_jump;  // Likewise. See failure.h.
};

JS_SELDOM inline void run_initializers(int, char**, char**) noexcept;

#ifdef __APPLE__
// While a library has this name, no linker has dropped the names of its static variables.
__attribute__((used)) static char names_are_kept;
#endif

}  // namespace js::detail

extern "C" {
__attribute__((visibility("default"))) js::detail::Initializers js_initializers = {
    js::detail::run_initializers, 0, 0, 0};
// What an initializer threw, or nothing.
__attribute__((visibility("default"))) char js_initializer_failure[2048];
}

namespace js::detail {

JS_SELDOM inline void note_initializer_failure(JsContext*, const char* type, const char* message) {
  __builtin_snprintf(js_initializer_failure, sizeof(js_initializer_failure), "%s%s%s", type,
                     *type ? ": " : "", message);
}

struct ProgramArguments {
  int count;
  char **values, **environment;
};

JS_SELDOM inline int call_initializers(void* closure) {
  const auto& given = *static_cast<ProgramArguments*>(closure);
  const uintptr_t list = reinterpret_cast<uintptr_t>(&js_initializers) + js_initializers.offset;
  for (uint64_t i = 0; i < js_initializers.count; ++i) {
    reinterpret_cast<const Initializer*>(list)[i](given.count, given.values, given.environment);
  }
  return 0;
}

inline void run_initializers(int argc, char** argv, char** environment) noexcept {
  may_jump = js_initializers.may_jump;
#ifdef JS_SKIP_INITIALIZERS
  return;
#endif
  JsContext context{};
  context.fail = note_initializer_failure;
  ProgramArguments arguments{argc, argv, environment};
  guarded(&context, "a global's initializer", call_initializers, &arguments);
}

// Keeps a loader that does not look at js_initializer_failure from running a half-made library.
__attribute__((always_inline)) inline bool refuses(const JsCall& call) {
  if (__builtin_expect(js_initializer_failure[0] == 0, 1)) return false;
  call.context->fail(call.context, "a global's initializer threw", js_initializer_failure);
  return true;
}

}  // namespace js::detail

#endif  // JAXSPLICE_INITIALIZERS_H_
