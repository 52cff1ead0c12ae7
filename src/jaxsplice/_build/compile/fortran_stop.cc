// Fortran's `stop` and `error stop`, as exceptions. These are the functions that gfortran calls for
// them. They are hidden, so only the code that is linked into this library finds them.
#include <jaxsplice/failure.h>
#include <stdio.h>
#include <stdlib.h>

namespace {

// Outside a call of ours, this ends the process as gfortran's own functions do.
[[noreturn]] void stop(const char* statement, const char* text, size_t length, int status,
                       bool quiet) {
  const int shown = static_cast<int>(length);
  const char* const gap = shown ? " " : "";
  if (!text) text = "";
  if (js::detail::can_leave()) throw js::Error("Fortran's %s%s%.*s", statement, gap, shown, text);
  if (!quiet && (shown || status)) fprintf(stderr, "%s%s%.*s\n", statement, gap, shown, text);
  exit(status);
}

[[noreturn]] void stop(const char* statement, int code, bool quiet) {
  char text[16];
  stop(statement, text, snprintf(text, sizeof(text), "%d", code), code, quiet);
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
}
