// Tells whose frames a jump would pass. A kernel may have reached any code
// through a function pointer, even Python and another library's call.
#ifndef JAXSPLICE_FRAMES_H_
#define JAXSPLICE_FRAMES_H_

#include <unwind.h>

#include "base.h"

namespace js::detail {

#ifdef __ELF__
// The start of a dl_phdr_info. <link.h> would define thousands of macros.
struct LoadedFile {
  uintptr_t address;
  const char* name;
};
__attribute__((visibility("default"))) int for_each_file(int (*)(LoadedFile*, size_t, void*), void*)
    JS_C_SYMBOL("dl_iterate_phdr");

// The last file that starts before an address.
JS_SELDOM inline LoadedFile file_of(uintptr_t address) {
  struct Search {
    JS_SELDOM static int visit(LoadedFile* file, size_t, void* own) {
      Search& self = *static_cast<Search*>(own);
      if (self.found.address < file->address && file->address <= self.address) self.found = *file;
      return 0;
    }
    uintptr_t address;
    LoadedFile found;
  } search{address, {0, ""}};
  for_each_file(Search::visit, &search);
  return search.found;
}

// Whether the frames up to the local variable `guard` are all of this library or of the C++
// runtime: those from here on, or from the call of std::terminate. An older Clang calls that from a
// helper with no unwind table. The walk ends there, knowing only that the noexcept function is this
// library's.
JS_UNSHARED JS_SELDOM inline bool owns_frames_up_to(const void* guard, bool from_terminate) {
  struct Walk {
    JS_SELDOM static _Unwind_Reason_Code visit(_Unwind_Context* frame, void* own) {
      Walk& self = *static_cast<Walk*>(own);
      if (_Unwind_GetCFA(frame) > self.guard) return _URC_END_OF_STACK;
      const LoadedFile file = file_of(_Unwind_GetIP(frame) - 1);
      bool is_runtime = false;
      const char* const runtimes[] = {"/libstdc++", "/libc++", "/libgcc_s", "/libunwind"};
      for (const char* name : runtimes) is_runtime |= __builtin_strstr(file.name, name) != nullptr;
      // The first frames are those of terminate handlers, which may be other libraries'.
      self.is_past_handlers |= is_runtime;
      self.can_pass = is_runtime || !self.is_past_handlers || file.address == self.library;
      return self.can_pass ? _URC_NO_REASON : _URC_END_OF_STACK;
    }
    uintptr_t guard, library;
    bool is_past_handlers, can_pass;
  };
  const LoadedFile own = file_of(reinterpret_cast<uintptr_t>(&owns_frames_up_to));
  Walk walk{reinterpret_cast<uintptr_t>(guard), own.address, !from_terminate, false};
  _Unwind_Backtrace(Walk::visit, &walk);
  return walk.is_past_handlers && walk.can_pass;
}
#else
inline bool owns_frames_up_to(const void*, bool) { return false; }
#endif

}  // namespace js::detail

#endif  // JAXSPLICE_FRAMES_H_
