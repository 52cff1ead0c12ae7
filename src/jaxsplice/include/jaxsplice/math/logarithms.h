// log and the functions that are made from it.
#ifndef JAXSPLICE_MATH_LOGARITHMS_H_
#define JAXSPLICE_MATH_LOGARITHMS_H_

#include "tables.h"

namespace js_math {

// 2^k (1 + f), where 1 + f is between sqrt(1 / 2) and sqrt(2).
template <class Real>
struct Factored {
  Real k, f;

  // log(1 + f) is 2 atanh(s) for s = f / (2 + f), and 2 s is f - s f.
  JS_STEP Real log_of_fraction() const {
    const Real s = f / (2 + f), square = s * s;
    return fma(s, fma(square + square, atanh_tail(square), -f), f);
  }

  JS_STEP Real log() const {
    return fma(k, kLn2<Real>.high, fma(k, kLn2<Real>.low, log_of_fraction()));
  }

  // With 10 more bits, which pow needs as it multiplies the error by up to 700.
  JS_STEP Sum<Real> precise_log() const {
    constexpr Real two = 2;
    const Real inverse = 1 / (2 + f), s = f * inverse;
    const Real s_low = fma(-s, f, fma(s, -two, f)) * inverse;
    const Real square = s * s;
    const Sum<Real> cube = product(Sum<Real>{square, fma(s, s, -square)}, s);
    const Sum<Real> head = exact_fma(cube.high, kThird<Real>.high, s);
    Real rest = fma(s_low, fma(square, 1 + square, Real(1)), head.low);
    rest = fma(cube.low, kThird<Real>.high, rest);
    rest = fma(cube.high, fma(square, atanh_far_tail(square), kThird<Real>.low), rest);
    rest = fma(k, kLn2<Real>.low / 2, rest);
    const Real most = fma(k, kLn2<Real>.high, head.high + head.high);
    const Real lost = fma(head.high, two, fma(k, kLn2<Real>.high, -most));
    const Sum<Real> total = exact_fma(rest, two, most);
    return {total.high, total.low + lost};
  }
};

// k + kBias for a positive, normal number.
template <class Real>
JS_STEP Bits<Real> exponent_of(Real x) {
  return (bits_of(x) + bits_of(Real(1)) - bits_of(Real(0.7071067811865476))) >> kFractionBits<Real>;
}

// The factors of x / 2^shift, for a positive, normal x.
template <class Real>
JS_STEP Factored<Real> factor_normal(Real x, Real shift = 0) {
  const Bits<Real> exponent = exponent_of(x);
  const Real k = from_bits<Real>(bits_of(kRounder<Real>) - kBias<Real> + exponent);
  const Real fraction =
      from_bits<Real>(bits_of(x) - ((exponent - kBias<Real>) << kFractionBits<Real>));
  return {k - (kRounder<Real> + shift), fraction - 1};
}

template <class Real>
JS_STEP Factored<Real> factor(Real x) {
  const bool subnormal = x < pick<Real>(0x1p-126f, 0x1p-1022);
  return factor_normal(x * choose(subnormal, Real(0x1p60), 1), choose(subnormal, Real(60), 0));
}

// `value`, or the logarithm of an x that is not positive and finite.
template <class Real>
JS_STEP Real in_domain(Real x, Real value) {
  const Real positive = choose(x < kInfinity<Real>, value, x);
  return choose(x < 0, kNan<Real>, choose(x == 0, -kInfinity<Real>, positive));
}

template <class Real>
JS_STEP Real log(Real x) {
  return in_domain(x, factor(x).log());
}

template <class Real>
JS_STEP Real log2(Real x) {
  const Factored<Real> parts = factor(x);
  return in_domain(x, fma(parts.log_of_fraction(), Real(1.4426950408889634), parts.k));
}

// Powers of ten give whole numbers.
template <class Real>
JS_STEP Real log10(Real x) {
  const Sum<Real> exact = product(factor(x).precise_log(), kLog10OfE<Real>);
  return in_domain(x, fma(exact.low + exact.low, Real(0.5), exact.high));
}

// 1 + x only chooses k. The fraction comes from x itself, and so loses none of its bits.
template <class Real>
JS_STEP Real log_of_one_plus(Real x) {
  const Real sum = 1 + x, scale = power_of_two<Real>(2 * kBias<Real> - exponent_of(sum));
  Factored<Real> parts = factor_normal(sum);
  parts.f = choose(sum < Real(0x1p60), fma(x, scale, scale - 1), parts.f);
  return in_domain(sum, parts.log());
}

template <class Real>
JS_STEP Real log1p(Real x) {
  return with_sign_of(log_of_one_plus(x), x);
}

// log(1 + x), or log(2 a) where a is so large that x has overflowed.
template <class Real>
JS_STEP Real inverse_hyperbolic(Real a, Real x) {
  const bool large = a > Real(0x1p60);
  return log_of_one_plus(choose(large, a, x)) + choose(large, kLn2<Real>.high, 0);
}

template <class Real>
JS_STEP Real asinh(Real x) {
  const Real a = abs(x), ratio = a / (1 + sqrt(fma(a, a, Real(1))));
  return with_sign_of(inverse_hyperbolic(a, fma(a, ratio, a)), x);
}

template <class Real>
JS_STEP Real acosh(Real x) {
  const Real t = x - 1, value = inverse_hyperbolic(x, t + sqrt(fma(t, t, t + t)));
  return choose(x < 1, kNan<Real>, value);
}

template <class Real>
JS_STEP Real atanh(Real x) {
  const Real a = abs(x);
  return with_sign_of(Real(0.5) * log_of_one_plus((a + a) / (1 - a)), x);
}

}  // namespace js_math

#endif  // JAXSPLICE_MATH_LOGARITHMS_H_
