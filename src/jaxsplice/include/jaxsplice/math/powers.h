// pow, cbrt and hypot. An answer that the type can hold, such as pow(10, 2), is exact.
#ifndef JAXSPLICE_MATH_POWERS_H_
#define JAXSPLICE_MATH_POWERS_H_

#include "exponentials.h"
#include "logarithms.h"

namespace js_math {

template <class Real>
inline Real general_power(Real x, Real y) {
  const Real a = abs(x), half = y / 2;
  Sum<Real> logarithm = factor(a).precise_log();
  logarithm.high = in_domain(a, logarithm.high);
  const Real magnitude = a == 1 ? 1 : exp_of_sum(product(logarithm, y));
  const Real if_whole = flipped(magnitude, rint(half) == half ? 0 : bits_of(x));
  const Real if_fraction = x < 0 && x > -kInfinity<Real> ? kNan<Real> : magnitude;
  return y == 0 ? 1 : rint(y) == y ? if_whole : if_fraction;
}

// Compilers turn these powers into one operation, so the replacement does too.
template <class Real>
JS_STEP Real pow(Real x, Real y) {
  return y == 2 ? x * x : y == -1 ? 1 / x : y == 1 ? x : general_power(x, y);
}

template <class Real>
inline Real cbrt(Real x) {
  const Real a = abs(x), root = exp_of_sum(product(factor(a).precise_log(), kThird<Real>));
  return with_sign_of(a == 0 ? 0 : a < kInfinity<Real> ? root : a, x);
}

template <class Real>
inline Real hypot(Real x, Real y) {
  constexpr Real far = pick<Real>(0x1p50f, 0x1p450), shift = pick<Real>(0x1p100f, 0x1p700);
  const Real a = abs(x), b = abs(y), large = a > b ? a : b, small = a > b ? b : a;
  const Real scale = large > far ? 1 / shift : large < 1 / far ? shift : 1;
  const Real unscale =
      power_of_two<Real>(2 * kBias<Real> - (bits_of(scale) >> kFractionBits<Real>));
  const Real u = large * scale, v = small * scale, length = sqrt(fma(u, u, v * v)) * unscale;
  return a == kInfinity<Real> ? a : b == kInfinity<Real> ? b : length;
}

}  // namespace js_math

#endif  // JAXSPLICE_MATH_POWERS_H_
