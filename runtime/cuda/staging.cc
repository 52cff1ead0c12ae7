#include "cuda/staging.h"

#include <optional>

#include "core/objects.h"
#include "core/small.h"
#include "cpu/handlers.h"
#include "cuda/pinned.h"
#include "cuda/threads.h"

namespace jaxsplice::cuda {
namespace {

constexpr size_t kAlignment = 64;  // What XLA gives on the CPU.

// A device buffer's twin in the pinned block.
struct Mirror {
  const XLA_FFI_Buffer* device;
  XLA_FFI_Buffer host;
  size_t offset, bytes;
};

}  // namespace

void run_staged(const Call& call, Stream stream) {
  const Layout& layout = call.site.kernel->layout;
  const size_t arguments = layout.arguments.size();
  const size_t inputs = arguments + (layout.access != Access::kNone);
  const size_t count = inputs + layout.results.size();

  Small<Mirror, 8> mirrors(count);
  size_t total = 0;
  for (size_t i = 0; i < count; ++i) {
    const XLA_FFI_Buffer* buffer = i < inputs ? call.arguments[i] : call.results[i - inputs];
    const ArraySpec* spec = i < arguments ? &layout.arguments[i]
                            : i < inputs  ? nullptr
                                          : &layout.results[i - inputs];
    const size_t bytes = spec ? bytes_of(*buffer, *spec) : sizeof(ObjectId);
    mirrors[i] = {buffer, *buffer, total, bytes};
    if (i >= inputs && spec->in_place >= 0) {
      mirrors[i].offset = mirrors[spec->in_place].offset;
    } else {
      total += (bytes + kAlignment - 1) / kAlignment * kAlignment;
    }
  }

  std::optional<Pinned> pinned;
  if (total > 0) pinned.emplace(total, call.xla.device(), stream);
  Small<XLA_FFI_Buffer*, 8> buffers(count);
  for (size_t i = 0; i < count; ++i) {
    Mirror& mirror = mirrors[i];
    mirror.host.data = pinned ? pinned->data() + mirror.offset : nullptr;
    buffers[i] = &mirror.host;
    if (i < inputs) copy_to_host(mirror.host.data, mirror.device->data, mirror.bytes, stream);
  }
  // The call runs on this thread, not in cuLaunchHostFunc, where taking the GIL can deadlock.
  wait(stream);
  ThreadedFrame frame(*call.xla.frame());
  run_on_host({call.site, frame.xla(), buffers.data(), buffers.data() + inputs});
  for (size_t i = inputs; i < count; ++i) {
    copy_to_device(mirrors[i].device->data, mirrors[i].host.data, mirrors[i].bytes, stream);
  }
}

}  // namespace jaxsplice::cuda
