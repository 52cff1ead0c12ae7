// pow, cbrt and hypot. An answer that the type can hold, such as pow(10, 2), is exact.
#ifndef JAXSPLICE_MATH_POWERS_H_
#define JAXSPLICE_MATH_POWERS_H_

#include "exponentials.h"
#include "logarithms.h"

namespace js_math {

template <class Real>
JS_STEP Real general_power(Real x, Real y) {
  const Real a = abs(x), half = y / 2;
  Sum<Real> logarithm = factor(a).precise_log();
  logarithm.high = choose(a == 0, -kInfinity<Real>, choose(a < kInfinity<Real>, logarithm.high, a));
  const Real magnitude = choose(a == 1, Real(1), exp_of_sum(product(logarithm, y)));
  const Real if_whole = choose(rint(half) == half, magnitude, flipped(magnitude, bits_of(x)));
  const Real if_fraction =
      choose(x < 0, choose(a < kInfinity<Real>, kNan<Real>, magnitude), magnitude);
  return choose(y == 0, Real(1), choose(rint(y) == y, if_whole, if_fraction));
}

// Compilers turn these powers into one operation where they are constants, and so does this.
template <class Real>
JS_STEP Real pow(Real x, Real y) {
  return choose(y == 2, x * x, choose(y == -1, 1 / x, choose(y == 1, x, general_power(x, y))));
}

template <class Real>
JS_STEP Real cbrt(Real x) {
  const Real a = abs(x), root = exp_of_sum(product(factor(a).precise_log(), kThird<Real>));
  return with_sign_of(choose(a == 0, 0, choose(a < kInfinity<Real>, root, a)), x);
}

template <class Real>
JS_STEP Real hypot(Real x, Real y) {
  constexpr Real far = pick<Real>(0x1p50f, 0x1p450), shift = pick<Real>(0x1p100f, 0x1p700);
  const Real a = abs(x), b = abs(y), large = choose(a > b, a, b), small = choose(a > b, b, a);
  const Real scale = choose(large > far, 1 / shift, choose(large < 1 / far, shift, 1));
  const Real unscale =
      power_of_two<Real>(2 * kBias<Real> - (bits_of(scale) >> kFractionBits<Real>));
  const Real u = large * scale, v = small * scale, length = sqrt(fma(u, u, v * v)) * unscale;
  return choose(a == kInfinity<Real>, a, choose(b == kInfinity<Real>, b, length));
}

}  // namespace js_math

#endif  // JAXSPLICE_MATH_POWERS_H_
