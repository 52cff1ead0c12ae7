// What XLA calls on the CPU.
#pragma once

#include "core/kernel.h"
#include "core/xla.h"

namespace jaxsplice {

// Site is registered with XLA as a type, so that a compiled program can own one for each call.
extern XLA_FFI_TypeId site_type_id;
extern XLA_FFI_TypeInfo site_type_info;

XLA_FFI_Error* instantiate_cpu(XLA_FFI_CallFrame* frame) noexcept;
XLA_FFI_Error* execute_cpu(XLA_FFI_CallFrame* frame) noexcept;

// Runs a call whose buffers are in host memory, holding its object if it has one. Throws Failure.
void run_on_host(const Call& call);

// The exception being handled, as an error that names the op. One that escaped would crash XLA.
XLA_FFI_Error* report_exception(const Xla& xla) noexcept;

}  // namespace jaxsplice
