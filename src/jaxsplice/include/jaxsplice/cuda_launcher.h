// The kernels of `cuda=`: functions that run on the host, see device memory, and launch.
#ifndef JAXSPLICE_CUDA_LAUNCHER_H_
#define JAXSPLICE_CUDA_LAUNCHER_H_

#include <cuda_runtime.h>

#include "method.h"

namespace js::detail {

// Adds the error of a launch, if there was one. Each library has a CUDA runtime of its own, so the
// error cannot be another's. Asking does not wait for the device.
inline int check_launches(const JsCall& call, int status) {
  const cudaError_t error = cudaGetLastError();
  if (error == cudaSuccess) return status;
  call.context->fail(call.context, cudaGetErrorName(error), cudaGetErrorString(error));
  return 1;
}

// One that uses arrays must take a js::Context&. Work on any stream but its own would race XLA's.
template <class Kernel, bool UsesArrays>
struct Launcher : Kernel {
  static constexpr bool matches = Kernel::matches && !(UsesArrays && Kernel::kPlain);
  // A jump to the entry point's guard would leave a launch's error for the next call to find.
  static int call(const JsCall& call) {
    const auto run = [&] { return Kernel::call(call); };
    return check_launches(call, detail::guarded(call.context, current_title(), run));
  }
};

template <class Plain>
struct DeviceLifetime : Plain {
  // An object whose constructor ignored a failed allocation or launch is not handed out.
  static int construct(JsCall& call, const char* title) {
    if (const int status = Plain::construct(call, title)) return check_launches(call, status);
    if (check_launches(call, 0) == 0) return 0;
    destroy(call, title);
    return 1;
  }
  static int destroy(const JsCall& call, const char* title) {
    return check_launches(call, Plain::destroy(call, title));
  }
};

}  // namespace js::detail

#endif  // JAXSPLICE_CUDA_LAUNCHER_H_
