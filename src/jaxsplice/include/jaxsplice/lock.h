// The lock of these headers, which they take seldom or briefly.
//
// It is not a pthread_mutex_t, because the build tells from a library's imports whether the user's
// code takes locks. For the same reason, no static local of ours has a dynamic initializer.
#ifndef JAXSPLICE_LOCK_H_
#define JAXSPLICE_LOCK_H_

#include <time.h>

namespace js::detail {

class Lock {
 public:
  void take() noexcept {
    for (unsigned tries = 0; __atomic_test_and_set(&is_taken_, __ATOMIC_ACQUIRE); ++tries) {
      const timespec pause{0, 50000};
      if (tries >= 100) nanosleep(&pause, nullptr);
    }
  }
  void release() noexcept { __atomic_clear(&is_taken_, __ATOMIC_RELEASE); }

 private:
  bool is_taken_ = false;
};

}  // namespace js::detail

#endif  // JAXSPLICE_LOCK_H_
