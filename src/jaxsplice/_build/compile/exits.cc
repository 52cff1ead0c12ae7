// `exit`, `abort` and a failed `assert`, as the failure of the call under way. The linker's --wrap
// sends them here, in a library that has one and that failure.h may jump out of. A throw would not
// do, since they are declared noexcept.
#include <jaxsplice/failure.h>

namespace {

// If this returns, the process ends as the user's code asked.
template <class... Values>
void fail_call(const char* format, Values... values) {
  using namespace js::detail;
  JS_NOTE("may exit");
  Escape* const escape = thread_state.escape;
  if (!can_leave() || !may_jump || !owns_frames_up_to(escape, /*from_terminate=*/false)) return;
  char cause[1024];
  __builtin_snprintf(cause, sizeof(cause), format, values...);
  escape->context->fail(escape->context, "", cause);
  jump_to(*escape);
}

}  // namespace

extern "C" {
// The linker gives only those that it wraps, and then nothing calls the others.
#pragma GCC visibility push(default)
__attribute__((weak)) void __real_exit(int);
__attribute__((weak)) void __real_abort();
__attribute__((weak)) void __real___assert_fail(const char*, const char*, unsigned, const char*);
#pragma GCC visibility pop

// They are weak, as the user may wrap the same functions.
__attribute__((weak)) void __wrap_exit(int status) {
  fail_call("exit(%d) was called", status);
  __real_exit(status);
}

__attribute__((weak)) void __wrap_abort() {
  fail_call("%s() was called", "abort");
  __real_abort();
}

__attribute__((weak)) void __wrap___assert_fail(const char* test, const char* file, unsigned line,
                                                const char* function) {
  const char* const slash = __builtin_strrchr(file, '/');  // The folder may be a temporary one.
  fail_call("assert(%.600s) failed at %s:%u", test, slash ? slash + 1 : file, line);
  __real___assert_fail(test, file, line, function);
}
}
