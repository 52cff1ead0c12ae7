// Fortran's ways to end the program, as exceptions. These are the functions that gfortran calls for
// them. They are hidden, so only the code that is linked into this library finds them.
#include <jaxsplice/failure.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

namespace {

#if defined(JS_LOCKS) && defined(__APPLE__)
constexpr bool kCountsLocks = false;  // This linker cannot have them counted.
#else
constexpr bool kCountsLocks = true;
#endif

// Where it cannot throw, this ends the process as gfortran's own functions do.
[[noreturn]] void stop(const char* statement, const char* text, size_t length, int status,
                       bool quiet) {
  const int shown = static_cast<int>(length);
  const char* const gap = shown ? " " : "";
  if (!text) text = "";
  if (kCountsLocks && js::detail::can_leave()) {
    throw js::Error("Fortran's %s%s%.*s", statement, gap, shown, text);
  }
  if (const js::detail::Escape* call = js::detail::thread_state.escape) {
    fprintf(stderr,
            "jaxsplice: %s: Fortran's %s%s%.*s\nIt ends the process where the code may be in an"
            " I/O statement, hold an OpenMP lock or run in a parallel region\n",
            call->title, statement, gap, shown, text);
    exit(status ? status : 1);
  }
  if (!quiet && (shown || status)) fprintf(stderr, "%s%s%.*s\n", statement, gap, shown, text);
  exit(status);
}

[[noreturn]] void stop(const char* statement, int code, bool quiet) {
  char text[16];
  stop(statement, text, snprintf(text, sizeof(text), "%d", code), code, quiet);
}

[[noreturn]] void fail_check(const char* where, const char* format, va_list values) {
  char problem[256], text[512];
  vsnprintf(problem, sizeof(problem), format, values);
  snprintf(text, sizeof(text), "%s. %s", problem, where);
  stop("run-time error:", text, strlen(text), 2, false);
}

}  // namespace

// They are weak, as the user may have written some already.
extern "C" {
__attribute__((weak)) void _gfortran_stop_string(const char* text, size_t length, bool quiet) {
  stop("STOP", text, length, 0, quiet);
}
__attribute__((weak)) void _gfortran_stop_numeric(int code, bool quiet) {
  stop("STOP", code, quiet);
}
__attribute__((weak)) void _gfortran_error_stop_string(const char* text, size_t length,
                                                       bool quiet) {
  stop("ERROR STOP", text, length, 1, quiet);
}
__attribute__((weak)) void _gfortran_error_stop_numeric(int code, bool quiet) {
  stop("ERROR STOP", code, quiet);
}
__attribute__((weak)) void _gfortran_exit_i4(const int32_t* code) {
  stop("EXIT", code ? *code : 0, true);
}
__attribute__((weak)) void _gfortran_exit_i8(const int64_t* code) {
  stop("EXIT", code ? static_cast<int>(*code) : 0, true);
}
__attribute__((weak)) void _gfortran_abort() { stop("ABORT", "", 0, 134, false); }
// The failed checks of -fcheck.
__attribute__((weak)) void _gfortran_runtime_error(const char* format, ...) {
  va_list values;
  va_start(values, format);
  fail_check("", format, values);
}
__attribute__((weak)) void _gfortran_runtime_error_at(const char* where, const char* format, ...) {
  va_list values;
  va_start(values, format);
  fail_check(where, format, values);
}
}

// JS_LOCKS lists the functions by which the library takes and frees locks, and the linker's --wrap
// sends their calls here. Each has at most one parameter, a pointer.
#if defined(JS_LOCKS) && !defined(__APPLE__)
static int& held() { return js::detail::thread_state.fortran_locks; }
#define JS_LOCK(take, release)                                                 \
  extern "C" void __real_##take(void*), __real_##release(void*);               \
  extern "C" void __wrap_##take(void* lock) { ++held(), __real_##take(lock); } \
  extern "C" void __wrap_##release(void* lock) { held() -= held() > 0, __real_##release(lock); }
JS_LOCKS
#endif
