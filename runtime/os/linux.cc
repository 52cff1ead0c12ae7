#include <sched.h>
#include <stdlib.h>
#include <time.h>

#include "os/os.h"

namespace jaxsplice::os {

int64_t milliseconds() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
  return int64_t{time.tv_sec} * 1000 + time.tv_nsec / 1000000;
}

int64_t cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

const char* const kCudaDriver = "libcuda.so.1";

void fail_at_exit() {
  // glibc lets a handler call exit again. It runs the handlers that are left, with the new status.
  on_exit(
      [](int status, void*) {
        if (status == 0) exit(1);
      },
      nullptr);
}

}  // namespace jaxsplice::os
