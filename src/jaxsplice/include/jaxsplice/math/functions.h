// The vectorising <cmath>. The headers in standard/ put it in the place of the C library's.
#ifndef JAXSPLICE_MATH_FUNCTIONS_H_
#define JAXSPLICE_MATH_FUNCTIONS_H_

// The functions need a fused multiply-add in hardware, and do not survive -ffast-math. They set no
// errno and must round to nearest, so they also give way to -fmath-errno and -frounding-math.
#if (defined(__FMA__) || defined(__ARM_FEATURE_FMA)) && !__FINITE_MATH_ONLY__ && \
    defined(__NO_MATH_ERRNO__) && !defined(__ROUNDING_MATH__) && !defined(JS_C_LIBRARY_MATH)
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
