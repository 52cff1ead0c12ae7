// js::f16 and js::bf16. They store 16 bits and compute as float.
#ifndef JAXSPLICE_HALF_H_
#define JAXSPLICE_HALF_H_

#include "base.h"

namespace js {
namespace detail {

// The conversions round to the nearest even value. They select rather than branch, so that loops
// over them vectorise, and pass through no subnormal float, which XLA's threads flush to zero.
struct Ieee16 {
  JS_INLINE static float widen(uint16_t half) {
    const uint32_t magnitude = half & 0x7fffu;
    const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00u ? 224u : 112u) << 23);
    const uint32_t tiny = bit_cast<uint32_t>(static_cast<int32_t>(magnitude) * 0x1p-24f);
    return bit_cast<float>((magnitude < 0x400u ? tiny : normal) | (half & 0x8000u) << 16);
  }
  JS_INLINE static uint16_t narrow(float value) {
    const uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & 0x7fffffffu;
    const uint32_t normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1)) >> 13;
    // The last place of 0.5f is worth 2^-24, the spacing of subnormal halves.
    const uint32_t tiny = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - (126u << 23);
    const uint32_t huge = magnitude > 0x7f800000u ? 0x7e00u : 0x7c00u;
    const uint32_t finite = magnitude < (113u << 23) ? tiny : normal;
    return static_cast<uint16_t>((magnitude >= (143u << 23) ? huge : finite) | (bits >> 31) << 15);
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
