// Lets all devices fail together when one of them makes a call for the rest.
//
// Such a call has the attribute "report", and a zeroed byte array as its last result before the
// token. It writes its error there. The program copies that to every device, whose fence raises it.
#pragma once

#include "core/xla.h"

namespace jaxsplice {

// Writes the exception being handled in the call's report. Returns false if the call has none.
bool defer_exception(XLA_FFI_CallFrame* frame) noexcept;

// Each result reuses its operand. The first is a report.
XLA_FFI_Error* fence_cpu(XLA_FFI_CallFrame* frame) noexcept;

}  // namespace jaxsplice
