#include "cuda/fence.h"

#include "cpu/fence.h"
#include "cpu/handlers.h"
#include "cuda/kernel.h"
#include "cuda/pinned.h"

namespace jaxsplice::cuda {

bool defer_exception(XLA_FFI_CallFrame* frame) noexcept {
  const Xla xla(frame);
  const XLA_FFI_Buffer* report = report_of(xla);
  if (report == nullptr) return false;
  try {
    const Stream stream = stream_of(xla);
    const Pinned pinned(report->dims[0], xla.device(), stream);
    wait(stream);
    write_report(xla, pinned.data(), report->dims[0]);
    copy_to_device(report->data, pinned.data(), report->dims[0], stream);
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
    return raise_report(xla, pinned.data(), report.dims[0]);
  } catch (...) {
    return report_exception(xla);
  }
}

}  // namespace jaxsplice::cuda
