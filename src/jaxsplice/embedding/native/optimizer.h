// One row's update. The formulas are those of Optax.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace embedding {

struct Optimizer {
  enum Kind { kSgd, kMomentum, kAdagrad, kRowwiseAdagrad, kAdam };

  // What all rows of one step share.
  struct Step {
    float rate, scale, shrink, correction1, correction2;
  };

  Kind kind;
  double learning_rate, b1, b2;  // `b1` is also the momentum.
  float eps, initial_state, weight_decay;

  // `number` counts the table's steps from 1.
  Step step(float rate, float scale, uint64_t number) const {
    return {rate, scale, rate * weight_decay, float(1 / (1 - std::pow(b1, number))),
            float(1 / (1 - std::pow(b2, number)))};
  }

  void update(const Step& step, float* __restrict row, float* __restrict state,
              const float* __restrict sum, int64_t dim) const {
    const float rate = step.rate, decay1 = b1, decay2 = b2, epsilon = eps;
    const auto gradient = [sum, scale = step.scale](int64_t j) { return scale * sum[j]; };
    if (const float shrink = step.shrink; weight_decay != 0) {
#pragma omp simd
      for (int64_t j = 0; j < dim; ++j) row[j] -= shrink * row[j];
    }
    switch (kind) {
      case kSgd:
#pragma omp simd
        for (int64_t j = 0; j < dim; ++j) row[j] -= rate * gradient(j);
        break;
      case kMomentum:
#pragma omp simd
        for (int64_t j = 0; j < dim; ++j) {
          state[j] = gradient(j) + decay1 * state[j];
          row[j] -= rate * state[j];
        }
        break;
      case kAdagrad:
#pragma omp simd
        for (int64_t j = 0; j < dim; ++j) {
          state[j] += gradient(j) * gradient(j);
          row[j] -= rate * inverse_root(state[j], epsilon) * gradient(j);
        }
        break;
      case kRowwiseAdagrad: {
        *state += sum_of_squares(gradient, dim) / dim;
        float scaled = rate * inverse_root(*state, epsilon);
#pragma omp simd
        for (int64_t j = 0; j < dim; ++j) row[j] -= scaled * gradient(j);
        break;
      }
      case kAdam: {
        const float gain1 = 1 - b1, gain2 = 1 - b2;
        const float scaled = rate * step.correction1, correction2 = step.correction2;
#pragma omp simd
        for (int64_t j = 0; j < dim; ++j) {
          float mean = state[j] = decay1 * state[j] + gain1 * gradient(j);
          float square = state[dim + j] =
              decay2 * state[dim + j] + gain2 * (gradient(j) * gradient(j));
          row[j] -= scaled * mean / (std::sqrt(square * correction2) + epsilon);
        }
      }
    }
  }

 private:
  static float inverse_root(float sum, float epsilon) {
    return sum == 0 ? 0 : 1 / std::sqrt(sum + epsilon);
  }

  // A fixed number of partial sums gives the same bits at every vector width.
  template <class Gradient>
  static float sum_of_squares(Gradient x, int64_t count) {
    float part[8] = {};
    int64_t j = 0;
    for (; j + 8 <= count; j += 8) {
      for (int k = 0; k < 8; ++k) part[k] += x(j + k) * x(j + k);
    }
    for (; j < count; ++j) part[0] += x(j) * x(j);
    return (part[0] + part[1] + (part[2] + part[3])) + (part[4] + part[5] + (part[6] + part[7]));
  }
};

}  // namespace embedding
