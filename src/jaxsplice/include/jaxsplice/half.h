// js::f16 and js::bf16. They store 16 bits and compute as float.
#ifndef JAXSPLICE_HALF_H_
#define JAXSPLICE_HALF_H_

#include "base.h"

namespace js {
namespace detail {

// The conversions round to the nearest even value. They select rather than branch, so that loops
// over them vectorise, and pass through no subnormal float, which XLA's threads flush to zero.
struct Ieee16 {
  // Read as if it were normal, a subnormal half is too large by 2^-14 less itself. Correcting a
  // normal one would make it larger, so the smaller of the two is right for both.
  JS_INLINE static float widen(uint16_t half) {
    const uint32_t bits = static_cast<uint32_t>(static_cast<int16_t>(half)) << 13;
    const float large = bit_cast<float>((bits & 0x0fffe000u) | 0x70000000u);
    const uint32_t normal = bit_cast<uint32_t>(large * 0x1p-112f);
    const uint32_t tiny = bit_cast<uint32_t>(large * 0x1p-111f - 0x1p-14f);
    const uint32_t magnitude = tiny < normal ? tiny : normal;
    return bit_cast<float>(magnitude | (bits & 0x80000000u));
  }
  // Adding a number 2^13 times as large rounds the fraction into the low bits of the sum. That
  // number's own low bits take the difference of the two biases off the exponent.
  JS_INLINE static uint16_t narrow(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffffu;
    const uint32_t bounded = magnitude < (143u << 23) ? magnitude : 143u << 23;
    const uint32_t exponent = (bounded > (113u << 23) ? bounded : 113u << 23) & 0x7f800000u;
    const float larger = bit_cast<float>(exponent + (13u << 23) + (-(113u << 10) & 0xffffu));
    const uint32_t rounded =
        bit_cast<uint32_t>(bit_cast<float>(bounded) + larger) + (exponent >> 13);
    const uint32_t unsigned_half = magnitude > 0x7f800000u ? 0x7e00u : rounded;
    return static_cast<uint16_t>(unsigned_half | (bits >> 16 & 0x8000u));
  }
};

struct Brain16 {
  JS_INLINE static float widen(uint16_t half) { return bit_cast<float>(uint32_t{half} << 16); }
  JS_INLINE static uint16_t narrow(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value);
    const bool nan = (bits & 0x7fffffffu) > 0x7f800000u;
    return static_cast<uint16_t>((nan ? bits | 0x400000u : bits + 0x7fffu + (bits >> 16 & 1)) >>
                                 16);
  }
};

template <class Format>
struct Half {
  Half() = default;
  JS_INLINE Half(float value) : bits(Format::narrow(value)) {}
  JS_INLINE operator float() const { return Format::widen(bits); }

  JS_INLINE Half& operator+=(float other) { return *this = float(*this) + other; }
  JS_INLINE Half& operator-=(float other) { return *this = float(*this) - other; }
  JS_INLINE Half& operator*=(float other) { return *this = float(*this) * other; }
  JS_INLINE Half& operator/=(float other) { return *this = float(*this) / other; }

  uint16_t bits;
};

}  // namespace detail

using f16 = detail::Half<detail::Ieee16>;
using bf16 = detail::Half<detail::Brain16>;

}  // namespace js

#endif  // JAXSPLICE_HALF_H_
