#include "cpu/fence.h"

#include <charconv>
#include <cstring>
#include <exception>
#include <functional>
#include <string_view>

#include "cpu/meeting.h"

namespace jaxsplice {

constexpr std::string_view kAbandoned =
    "another device of this program has failed or stalled, in a call that is not jaxsplice's. If "
    "it only sleeps, raise --xla_cpu_collective_call_terminate_timeout_seconds in XLA_FLAGS";

const XLA_FFI_Buffer* report_of(const Xla& xla) noexcept {
  if (xla.attribute("report").empty()) return nullptr;
  const XLA_FFI_Rets& results = xla.frame()->rets;
  const auto* last = static_cast<const XLA_FFI_Buffer*>(results.rets[results.size - 1]);
  if (last->dtype != XLA_FFI_DataType_TOKEN) return last;
  return static_cast<const XLA_FFI_Buffer*>(results.rets[results.size - 2]);
}

void write_report(const Xla& xla, char* report, size_t size) noexcept {
  const size_t room = size - sizeof(int32_t) - 1;
  size_t length = 0;
  const auto append = [&](std::string_view text) {
    length += text.copy(report + length, room - length);
  };
  std::memset(report, 0, size);
  append(xla.attribute("op"));
  append(": ");
  try {
    throw;
  } catch (const std::exception& error) {
    append(error.what());
  } catch (...) {
    append("unknown C++ exception");
  }
  const int32_t status = (std::hash<std::string_view>()({report, length}) & 0x7fffffff) | 1;
  std::memcpy(report + size - sizeof status, &status, sizeof status);
}

XLA_FFI_Error* raise_report(const Xla& xla, const char* report, size_t size) noexcept {
  return report[0] == '\0' ? nullptr : xla.error({report, strnlen(report, size)});
}

bool defer_exception(XLA_FFI_CallFrame* frame) noexcept {
  const Xla xla(frame);
  const XLA_FFI_Buffer* report = report_of(xla);
  if (report != nullptr) write_report(xla, static_cast<char*>(report->data), report->dims[0]);
  return report != nullptr;
}

XLA_FFI_Error* fence_cpu(XLA_FFI_CallFrame* frame) noexcept {
  if (describe_handler(frame, 0, XLA_FFI_TypeId{0})) return nullptr;
  const Xla xla(frame);
  if (const std::string_view text = xla.attribute("meet"); !text.empty()) {
    int32_t devices = 1;
    std::from_chars(text.data(), text.data() + text.size(), devices);
    const void* group = static_cast<XLA_FFI_Buffer*>(frame->args.args[1])->data;
    try {
      if (!meeting::attend(xla.run_id(), *static_cast<const int32_t*>(group), devices))
        return xla.error(kAbandoned);
    } catch (...) {  // With no memory to wait here, the collective does the waiting.
    }
  }
  const auto& report = *static_cast<XLA_FFI_Buffer*>(frame->args.args[0]);
  return raise_report(xla, static_cast<const char*>(report.data), report.dims[0]);
}

}  // namespace jaxsplice
