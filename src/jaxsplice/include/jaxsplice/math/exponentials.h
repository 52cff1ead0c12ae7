// exp and the functions that are made from it.
#ifndef JAXSPLICE_MATH_EXPONENTIALS_H_
#define JAXSPLICE_MATH_EXPONENTIALS_H_

#include "tables.h"

namespace js_math {

// Past these, exp overflows and underflows, even when halved.
template <class Real>
inline constexpr Real kLargestLog = pick<Real>(90, 711);
template <class Real>
inline constexpr Real kSmallestLog = pick<Real>(-105, -746);
// Past this, exp(-x) is lost beside 1.
template <class Real>
inline constexpr Real kSaturated = pick<Real>(18, 38);

// 2^k (1 + r + rest), where r is small and `rest` is smaller.
template <class Real>
struct Exponential {
  Bits<Real> k;
  Real r, rest;

  // 2^k is applied in two halves, as it need not be a normal number itself.
  JS_STEP Real value() const {
    const Bits<Real> both = k + 2 * kBias<Real>, half = both >> 1;
    const Real first = power_of_two<Real>(half);
    return fma(r + rest, first, first) * power_of_two<Real>(both - half);
  }

  JS_STEP Real half() const { return Exponential{k - 1, r, rest}.value(); }

  // Only where the exponent is within kSaturated of zero.
  JS_STEP Real less_one() const {
    const Real scale = power_of_two<Real>(k + kBias<Real>);
    return fma(rest, scale, fma(r, scale, scale - 1));
  }
};

// exp(x) before its last rounding. `Precise` also keeps what the reduction of x rounds away.
template <bool Precise, class Real>
JS_STEP Exponential<Real> exponential(Real x) {
  const Real rounded = fma(x, 1 / kLn2<Real>.high, kRounder<Real>), n = rounded - kRounder<Real>;
  const Sum<Real> r = exact_fma(n, -kLn2<Real>.low, fma(n, -kLn2<Real>.high, x));
  const Real square = r.high * r.high, tail = exp_tail(r.high);
  return {bits_of(rounded) - bits_of(kRounder<Real>), r.high,
          Precise ? fma(square, tail, r.low) : square * tail};
}

// `value`, unless exp(x) is certain to overflow or underflow.
template <class Real>
JS_STEP Real in_range(Real x, Real value) {
  return choose(x > kLargestLog<Real>, kInfinity<Real>, choose(x < kSmallestLog<Real>, 0, value));
}

template <class Real>
JS_STEP Real exp_of_sum(Sum<Real> x) {
  Exponential<Real> e = exponential<true>(x.high);
  e.rest = fma(x.low, 1 + e.r + e.rest, e.rest);
  return in_range(x.high, e.value());
}

template <class Real>
JS_STEP Real exp(Real x) {
  return in_range(x, exponential<false>(x).value());
}

template <class Real>
JS_STEP Real exp2(Real x) {
  const Real n = rint(x), r = (x - n) * kLn2<Real>.high;
  const Exponential<Real> e{bits_of(n + kRounder<Real>) - bits_of(kRounder<Real>), r,
                            r * r * exp_tail(r)};
  return in_range(x * kLn2<Real>.high, e.value());
}

template <class Real>
JS_STEP Real expm1(Real x) {
  const Exponential<Real> e = exponential<true>(x);
  const Real large = in_range(x, e.value()) - 1, small = with_sign_of(e.less_one(), x);
  return choose(abs(x) < kSaturated<Real>, small, large);
}

template <class Real>
JS_STEP Real sinh(Real x) {
  const Real a = abs(x);
  const Exponential<Real> e = exponential<true>(a);
  const Real t = e.less_one(), small = Real(0.5) * (t + t / (t + 1)), large = in_range(a, e.half());
  return with_sign_of(choose(a < kSaturated<Real>, small, large), x);
}

template <class Real>
JS_STEP Real cosh(Real x) {
  const Real a = abs(x), half = in_range(a, exponential<false>(a).half());
  return half + Real(0.25) / half;
}

template <class Real>
JS_STEP Real tanh(Real x) {
  const Real twice = 2 * abs(x), t = exponential<true>(twice).less_one(), ratio = t / (t + 2);
  return with_sign_of(choose(twice > kSaturated<Real> + 1, 1, ratio), x);
}

template <class Real>
JS_STEP Real erf(Real x) {
  const Real a = abs(x), small = fma(a, erf_tail(a * a), a);
  const Exponential<Real> e = exponential<false>(log_of_erfc(a - 1));
  const Real scale = power_of_two<Real>(e.k + kBias<Real>);
  const Real large = fma(e.r + e.rest, -scale, 1 - scale);
  return with_sign_of(choose(a > pick<Real>(4, 6), 1, choose(a >= 1, large, small)), x);
}

template <class Real>
JS_STEP Real erfc(Real x) {
  const Real a = abs(x), t = a / (a + 3), factor = t * erfc_factor(fma(t, Real(2), Real(-1)));
  const Real gaussian = exp_of_sum(product(Sum<Real>{-a, 0}, a));
  const Real tail = fma(gaussian, factor, gaussian) / fma(a, Real(2), Real(1));
  const Real upper = choose(a > pick<Real>(10.2f, 27.5), 0, tail);
  return choose(x < 0, 2 - upper, upper);
}

}  // namespace js_math

#endif  // JAXSPLICE_MATH_EXPONENTIALS_H_
