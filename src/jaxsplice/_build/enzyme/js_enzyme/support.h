// What support.cc gives to the code that Enzyme sees. It is linked only after Enzyme has run.
#ifndef JAXSPLICE_ENZYME_SUPPORT_H_
#define JAXSPLICE_ENZYME_SUPPORT_H_

#include <jaxsplice/abi.h>

// How far a run of items has come.
struct JsEnzymeProgress {
  volatile int64_t item;
  volatile bool took_memory;  // If so, js_enzyme_end_item is due.
};

extern "C" {

// Calls `loop`, and reports what it throws.
typedef void (*JsEnzymeLoop)(const JsCall&, JsEnzymeProgress&);
int js_enzyme_run(JsCall* call, const char* title, JsEnzymeLoop loop) noexcept;
void js_enzyme_end_item() noexcept;

// Memory that lasts to the end of the item. Enzyme takes as much again for its derivative.
__attribute__((malloc, returns_nonnull)) void* js_enzyme_scratch(size_t bytes);
void js_enzyme_unscratch(void* memory) noexcept;

int js_enzyme_device() noexcept;
}

#endif  // JAXSPLICE_ENZYME_SUPPORT_H_
