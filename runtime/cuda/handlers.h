// What XLA calls on a GPU. The handlers keep no state in XLA: the plugin has a registry of types of
// its own, and an executable with state cannot be serialised.
#pragma once

#include <Python.h>

#include "core/xla.h"

namespace jaxsplice::cuda {

XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame) noexcept;
// The same, but XLA may record the call's launches in a command buffer and replay them.
XLA_FFI_Error* execute_capturable(XLA_FFI_CallFrame* frame) noexcept;

// An exported program may name device code that nothing in this process has lowered, and so built.
// `resolve(key)` then gets one chance to register it. It returns why it could not, or "".
void set_resolver(PyObject* resolve);

}  // namespace jaxsplice::cuda
