// A weighted sum of rows, in the order that they are added.
#pragma once

#include <cstdint>

namespace embedding {

// It gathers some rows first, so that their sum stays in registers and is stored once.
class RowSum {
 public:
  // The sum starts from `zero`, or `onto` what is there.
  RowSum(float* to, int64_t width, float zero, bool onto = false)
      : to_(to), width_(width), zero_(zero), onto_(onto) {}

  // The row must stay as it is until the next flush.
  void add(float weight, const float* row) {
    weights_[count_] = weight, rows_[count_] = row;
    if (++count_ == kMost) flush();
  }

  [[gnu::noinline]] void flush() {
    tiles<float, 1>(tiles<Lane, 1>(tiles<Lane, 2>(tiles<Lane, 8>(0))));
    count_ = 0, onto_ = true;
  }

  // Starts another sum, after a flush.
  void restart(float* to) { to_ = to, onto_ = false; }

 private:
  static constexpr int kMost = 16;
#ifdef __AVX__
  typedef float Lane __attribute__((vector_size(32)));
#else
  typedef float Lane __attribute__((vector_size(16)));
#endif

  // Sums columns from `j` on, `kCount` registers at a time. Returns the first that is left over.
  template <class Register, int kCount>
  [[gnu::always_inline]] int64_t tiles(int64_t j) const {
    constexpr int kLanes = sizeof(Register) / sizeof(float);
    for (; j + kCount * kLanes <= width_; j += kCount * kLanes) {
      Register sum[kCount];
#pragma GCC unroll 8
      for (int k = 0; k < kCount; ++k) {
        sum[k] = onto_ ? load<Register>(to_ + j + k * kLanes) : zero_ - Register{};
      }
      for (int i = 0; i < count_; ++i) {
#pragma GCC unroll 8
        for (int k = 0; k < kCount; ++k) {
          sum[k] += weights_[i] * load<Register>(rows_[i] + j + k * kLanes);
        }
      }
      float* to = to_ + j;
#pragma GCC unroll 8
      for (int k = 0; k < kCount; ++k) __builtin_memcpy(to + k * kLanes, &sum[k], sizeof(Register));
    }
    return j;
  }

  template <class Register>
  [[gnu::always_inline]] static Register load(const float* from) {
    Register value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
  }

  float* to_;
  int64_t width_;
  float zero_;
  bool onto_;
  int count_ = 0;
  float weights_[kMost];
  const float* rows_[kMost];
};

}  // namespace embedding
