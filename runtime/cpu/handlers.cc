#include "cpu/handlers.h"

#include <cstring>

#include "core/objects.h"
#include "cpu/fence.h"
#include "cpu/meeting.h"
#include "os/os.h"

namespace jaxsplice {
namespace {

// XLA gives an in-place result its argument's buffer, but does not promise to.
__attribute__((noinline)) void fill_in_place_results(const Call& call, const Layout& layout) {
  for (size_t i = 0; i < layout.results.size(); ++i) {
    const ArraySpec& spec = layout.results[i];
    if (spec.in_place < 0) continue;
    const XLA_FFI_Buffer &from = *call.arguments[spec.in_place], &to = *call.results[i];
    const int64_t bytes = product(to.dims, to.dims + to.rank) * spec.itemsize;
    if (from.data != to.data && bytes > 0) std::memcpy(to.data, from.data, bytes);
  }
}

__attribute__((noinline)) void run_method(Call call) {
  const Kernel& kernel = *call.site.kernel;
  ObjectId id;
  std::memcpy(id.data(), call.arguments[kernel.layout.arguments.size()]->data, sizeof id);
  ObjectLock object(id, call.site.object_type, kernel.layout.access);
  call.self = object.self();
  call.lock = &object;
  kernel.run(call);
}

__attribute__((noinline)) void run_awaited(const Call& call) {
  const meeting::Awaited awaited;
  run_on_host(call);
}

// The allocator often gives a block this large fresh pages, and their faults then cost more
// than most kernels do.
constexpr size_t kLargeResult = 4 << 20;

void prepare_large_results(const Call& call) {
  const std::vector<ArraySpec>& results = call.site.kernel->layout.results;
  bool found = false;
  for (size_t i = 0; i < results.size(); ++i) {
    const size_t bytes = bytes_of(*call.results[i], results[i]);
    if (bytes < kLargeResult) continue;
    os::prefer_large_pages(call.results[i]->data, bytes);
    found = true;
  }
  if (!found) call.site.may_have_large_results.store(false, std::memory_order_relaxed);
}

}  // namespace

XLA_FFI_TypeId site_type_id{0};
XLA_FFI_TypeInfo site_type_info{XLA_FFI_TypeInfo_STRUCT_SIZE, nullptr,
                                [](void* site) { delete static_cast<Site*>(site); }};

XLA_FFI_Error* report_exception(const Xla& xla) noexcept {
  try {
    std::string message(xla.attribute("op"));
    try {
      throw;
    } catch (const std::exception& error) {
      message.append(": ").append(error.what());
    } catch (...) {
      message.append(": unknown C++ exception");
    }
    return xla.error(message);
  } catch (...) {
    return xla.error("out of memory");
  }
}

void run_on_host(const Call& call) {
  const Kernel& kernel = *call.site.kernel;
  const Layout& layout = kernel.layout;
  if (layout.in_place) fill_in_place_results(call, layout);
  if (layout.access == Access::kNone) return kernel.run(call);
  run_method(call);
}

XLA_FFI_Error* instantiate_cpu(XLA_FFI_CallFrame* frame) noexcept {
  if (describe_handler(frame, 0, site_type_id)) return nullptr;
  const Xla xla(frame);
  try {
    auto site = std::make_unique<Site>(xla);
    JS_XLA_ARGS(State_Set, args);
    args.ctx = frame->ctx;
    args.stage = XLA_FFI_ExecutionStage_INSTANTIATE;
    args.type_id = &site_type_id;
    args.state = site.get();
    XLA_FFI_Error* error = frame->api->XLA_FFI_State_Set(&args);
    if (error == nullptr) site.release();
    return error;
  } catch (...) {
    return report_exception(xla);
  }
}

XLA_FFI_Error* execute_cpu(XLA_FFI_CallFrame* frame) noexcept {
  if (describe_handler(frame, 0, XLA_FFI_TypeId{0})) return nullptr;
  JS_XLA_ARGS(State_Get, args);
  args.ctx = frame->ctx;
  args.stage = XLA_FFI_ExecutionStage_INSTANTIATE;
  args.type_id = &site_type_id;
  if (XLA_FFI_Error* error = frame->api->XLA_FFI_State_Get(&args)) return error;
  const Call call{*static_cast<const Site*>(args.state), Xla(frame),
                  reinterpret_cast<XLA_FFI_Buffer**>(frame->args.args),
                  reinterpret_cast<XLA_FFI_Buffer**>(frame->rets.rets)};
  if (call.site.may_have_large_results.load(std::memory_order_relaxed)) prepare_large_results(call);
  try {
    call.site.is_awaited ? run_awaited(call) : run_on_host(call);
    return nullptr;
  } catch (...) {
    return defer_exception(frame) ? nullptr : report_exception(Xla(frame));
  }
}

}  // namespace jaxsplice
