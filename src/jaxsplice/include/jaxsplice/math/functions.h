// The vectorising <cmath>. The headers in standard/ put it in the place of the C library's.
#ifndef JAXSPLICE_MATH_FUNCTIONS_H_
#define JAXSPLICE_MATH_FUNCTIONS_H_

// The functions need a fused multiply-add in hardware, and do not survive -ffast-math.
#if (defined(__FMA__) || defined(__ARM_FEATURE_FMA)) && !__FINITE_MATH_ONLY__
#define JS_VECTOR_MATH

#ifdef __clang__
#pragma float_control(precise, on, push)
#endif

#include "angles.h"
#include "exponentials.h"
#include "logarithms.h"
#include "powers.h"

#ifdef __clang__
#pragma float_control(pop)
#endif

#endif

#endif  // JAXSPLICE_MATH_FUNCTIONS_H_
