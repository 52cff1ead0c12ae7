// The trigonometric functions and their inverses.
#ifndef JAXSPLICE_MATH_ANGLES_H_
#define JAXSPLICE_MATH_ANGLES_H_

#include "tables.h"

namespace js_math {

// An angle as quarter turns, of which the two low bits count, and a rest within pi / 4.
template <class Real>
struct Angle {
  Bits<Real> quarters;
  Real rest;

  // The sine of this angle plus `more` quarter turns.
  JS_STEP Real sine(Bits<Real> more) const {
    const Real square = rest * rest, odd = fma(rest * square, sin_tail(square), rest);
    const Real even = fma(square, fma(square, cos_tail(square), Real(-0.5)), Real(1));
    const Bits<Real> total = quarters + more;
    return flipped(choose(total & 1, even, odd), total << (8 * sizeof(Real) - 2));
  }
};

// A float has so few bits that two doubles of 2 / pi suffice, if they are the right two.
template <class Real, std::enable_if_t<kIsFloat<Real>, int> = 0>
JS_STEP Angle<Real> reduce(Real magnitude) {
  const double a = magnitude;
  Sum<double> turns = kQuarterTurns[0];
  const auto from = [&](double start, Sum<double> other) __attribute__((always_inline)) {
    turns = {choose(a >= start, other.high, turns.high), choose(a >= start, other.low, turns.low)};
  };
  from(0x1p44, kQuarterTurns[1]);
  from(0x1p65, kQuarterTurns[2]);
  from(0x1p86, kQuarterTurns[3]);
  from(0x1p107, kQuarterTurns[4]);
  const double rounded = fma(a, turns.high, kRounder<double>);
  const double rest = fma(a, turns.low, fma(a, turns.high, kRounder<double> - rounded));
  return {static_cast<uint32_t>(bits_of(rounded)), static_cast<Real>(rest * kHalfPi<double>.high)};
}

// kTwoOverPi[At + index], for an index below 2 Step. A lookup would not vectorise well.
template <int At, int Step = 8>
JS_STEP uint64_t word_of_two_over_pi(uint64_t index) {
  if constexpr (Step == 0) {
    return kTwoOverPi[At];
  } else {
    const uint64_t near = word_of_two_over_pi<At, Step / 2>(index);
    const uint64_t far = word_of_two_over_pi<At + Step, Step / 2>(index);
    return near ^ ((near ^ far) & -(index / Step & 1));
  }
}

// Payne and Hanek's method: of 2 / pi, only the 192 bits after those that give whole turns matter.
// They start at the table's first bit for 2^30, whose biased exponent is 1053.
template <class Real>
JS_STEP Angle<Real> reduce_huge(Real a) {
  const uint64_t start = (bits_of(a) >> 52) - 1053, index = start >> 6, shift = start & 63;
  const auto joined = [&](uint64_t left, uint64_t right) __attribute__((always_inline)) {
    return left << shift | right >> 1 >> (63 - shift);
  };
  constexpr int at = sizeof(Real) - 8;  // Zero, but it keeps the words from being made unasked.
  const uint64_t w0 = word_of_two_over_pi<at>(index), w1 = word_of_two_over_pi<at + 1>(index);
  const uint64_t w2 = word_of_two_over_pi<at + 2>(index), w3 = word_of_two_over_pi<at + 3>(index);
  const uint64_t high = joined(w0, w1), middle = joined(w1, w2), low = joined(w2, w3);
  // The low 48 bits, in units of the last place of `one`.
  const auto piece = [](uint64_t bits, Real one) __attribute__((always_inline)) {
    return from_bits<Real>((bits & 0xffffffffffff) | bits_of(one)) - one;
  };
  const Real c0 = piece(high >> 16, 0x1p6), c1 = piece(high << 32 | middle >> 32, 0x1p-42);
  const Real c2 = piece(middle << 16 | low >> 48, 0x1p-90), c3 = piece(low, 0x1p-138);
  const Real whole = from_bits<Real>((bits_of(a) & 0xfffffffffffff) | bits_of(0x1p52));
  const Real turns = rint(whole * c0 / 4), exact = fma(whole, c0, turns * -4);
  const Real n = rint(fma(whole, c1, exact));
  const Real most = fma(whole, c1, exact - n);
  Sum<Real> rest = exact_fma(whole, c2, most);
  // A small `most` may cancel with the next term, and their sum is then exact.
  rest.low = fma(whole, c3, choose(abs(most) > 0x1p-38, rest.low, 0));
  const Real small = fma(rest.high, kHalfPi<Real>.low, rest.low * kHalfPi<Real>.high);
  const Real radians = fma(rest.high, kHalfPi<Real>.high, small);
  return {bits_of(n + kRounder<Real>), choose(a < kInfinity<Real>, radians, kNan<Real>)};
}

template <class Real, std::enable_if_t<!kIsFloat<Real>, int> = 0>
JS_STEP Angle<Real> reduce(Real a) {
  if (a >= 0x1p30) return reduce_huge(a);
  const Real rounded = fma(a, 1 / kHalfPi<Real>.high, kRounder<Real>), n = kRounder<Real> - rounded;
  const Real rest = fma(n, kHalfPi<Real>.low, fma(n, kHalfPi<Real>.high, a));
  return {bits_of(rounded), fma(n, kHalfPiRest, rest)};
}

template <class Real>
JS_STEP Real sin(Real x) {
  return flipped(reduce(abs(x)).sine(0), bits_of(x));
}

template <class Real>
JS_STEP Real cos(Real x) {
  return reduce(abs(x)).sine(1);
}

template <class Real>
JS_STEP Real tan(Real x) {
  const Angle<Real> angle = reduce(abs(x));
  return flipped(angle.sine(0) / angle.sine(1), bits_of(x));
}

template <class Real>
JS_STEP Real atan2(Real y, Real x) {
  const Real a = abs(y), b = abs(x), quotient = choose(a > b, b, a) / choose(a > b, a, b);
  const Real slope = choose(a != b, quotient, choose(a == 0, 0, Real(1))), square = slope * slope;
  const Real octant = fma(slope * square, atan_tail(square), slope);
  const bool leftward = bits_of(x) & kSignBit<Real>;
  const Real quarters = choose(a > b, 1, choose(leftward, Real(2), 0));
  const Real rest = flipped(choose(a > b, -octant, octant), bits_of(x));
  const Real angle = fma(quarters, kHalfPi<Real>.high, fma(quarters, kHalfPi<Real>.low, rest));
  return with_sign_of(angle, y);
}

template <class Real>
JS_STEP Real atan(Real x) {
  return atan2(x, Real(1));
}

template <class Real>
JS_STEP Real asin(Real x) {
  return atan2(x, abs(sqrt(fma(-x, x, Real(1)))));
}

template <class Real>
JS_STEP Real acos(Real x) {
  return atan2(abs(sqrt(fma(-x, x, Real(1)))), x);
}

}  // namespace js_math

#endif  // JAXSPLICE_MATH_ANGLES_H_
