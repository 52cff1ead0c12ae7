#include "cuda/fence.h"

#include <cstring>

#include "core/failure.h"
#include "cpu/handlers.h"
#include "cuda/kernel.h"
#include "cuda/pinned.h"

namespace jaxsplice::cuda {
namespace {

// Never empty, which would read as success.
std::string describe_exception() {
  try {
    throw;
  } catch (const std::exception& error) {
    return *error.what() ? error.what() : "failed";
  } catch (...) {
    return "unknown C++ exception";
  }
}

}  // namespace

bool defer_exception(XLA_FFI_CallFrame* frame) noexcept {
  const Xla xla(frame);
  if (xla.attribute("report").empty()) return false;
  try {
    const std::string message = describe_exception();
    const auto& report = *static_cast<XLA_FFI_Buffer*>(frame->rets.rets[frame->rets.size - 2]);
    const Stream stream = stream_of(xla);
    const Pinned pinned(report.dims[0], xla.device(), stream);
    wait(stream);
    const size_t length = message.copy(pinned.data(), report.dims[0] - 1);
    copy_to_device(report.data, pinned.data(), length, stream);
    return true;
  } catch (...) {
    return false;
  }
}

XLA_FFI_Error* fence(XLA_FFI_CallFrame* frame) noexcept {
  if (describe_handler(frame, 0, XLA_FFI_TypeId{0})) return nullptr;
  const Xla xla(frame);
  try {
    const auto& report = *static_cast<XLA_FFI_Buffer*>(frame->args.args[0]);
    // One byte is no report but a mark, whose place in the stream is all that matters.
    if (product(report.dims, report.dims + report.rank) <= 1) return nullptr;
    const Stream stream = stream_of(xla);
    const Pinned pinned(report.dims[0], xla.device(), stream);
    copy_to_host(pinned.data(), report.data, report.dims[0], stream);
    wait(stream);
    const size_t length = strnlen(pinned.data(), report.dims[0]);
    if (length > 0) throw Failure(std::string(pinned.data(), length));
    return nullptr;
  } catch (...) {
    return report_exception(xla);
  }
}

}  // namespace jaxsplice::cuda
