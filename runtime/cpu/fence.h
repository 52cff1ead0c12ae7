// Lets all devices fail together when a call fails on only some.
//
// Such a call has the attribute "report", and a zeroed byte array as its last result before any
// token. It writes its error there. The program copies that to every device, whose fence raises it.
//
// A report holds the message, padded with zeros. Its last four bytes are the status: a positive
// hash of the message. Devices share only that until one has failed, and then choose by it.
#pragma once

#include <cstddef>

#include "core/xla.h"

namespace jaxsplice {

// The call's report, or null if it has none.
const XLA_FFI_Buffer* report_of(const Xla& xla) noexcept;

// Fills `size` bytes of host memory with the report of the exception being handled.
void write_report(const Xla& xla, char* report, size_t size) noexcept;

// The error in a report that is in host memory, or null if it is empty.
XLA_FFI_Error* raise_report(const Xla& xla, const char* report, size_t size) noexcept;

// Writes the exception being handled in the call's report. Returns false if the call has none.
bool defer_exception(XLA_FFI_CallFrame* frame) noexcept;

// Each result reuses an operand. The first operand is a report. With the attribute "meet", it first
// waits for that many devices to reach it with the same second operand, an int32.
XLA_FFI_Error* fence_cpu(XLA_FFI_CallFrame* frame) noexcept;

}  // namespace jaxsplice
