#include "cpu/fence.h"

#include <stdexcept>

#include "cpu/handlers.h"

namespace jaxsplice {

bool defer_exception(XLA_FFI_CallFrame* frame) noexcept {
  const Xla xla(frame);
  if (xla.attribute("report").empty()) return false;
  const auto& report = *static_cast<XLA_FFI_Buffer*>(frame->rets.rets[frame->rets.size - 2]);
  char* text = static_cast<char*>(report.data);
  const auto write = [&](std::string_view message) {
    if (message.empty()) message = "failed";
    message.copy(text, report.dims[0] - 1);
  };
  try {
    throw;
  } catch (const std::exception& error) {
    write(error.what());
  } catch (...) {
    write("unknown C++ exception");
  }
  return true;
}

XLA_FFI_Error* fence_cpu(XLA_FFI_CallFrame* frame) noexcept {
  if (describe_handler(frame, 0, XLA_FFI_TypeId{0})) return nullptr;
  const char* text =
      static_cast<const char*>(static_cast<XLA_FFI_Buffer*>(frame->args.args[0])->data);
  if (text[0] == '\0') return nullptr;
  try {
    throw std::runtime_error(text);
  } catch (...) {
    return report_exception(Xla(frame));
  }
}

}  // namespace jaxsplice
