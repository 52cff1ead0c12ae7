// Under math="strict", this lets GCC vectorise exp, log, sin and the like through glibc's libmvec.
// An item's last bits then depend on its place in the batch. The other choices of math= have no
// use for it.
#ifndef JAXSPLICE_VECTOR_MATH_H_
#define JAXSPLICE_VECTOR_MATH_H_

#include <cmath>

// glibc makes these same declarations itself, but only under -ffast-math.
#if defined(__GLIBC__) && defined(__x86_64__) && !defined(__clang__) && !defined(__CUDACC__) && \
    !defined(__FAST_MATH__) && !defined(JAXSPLICE_MATH_AFTER_H_)

#define JS_SIMD extern "C" __attribute__((simd("notinbranch")))
#define JS_UNARY(name)                  \
  JS_SIMD double name(double) noexcept; \
  JS_SIMD float name##f(float) noexcept
#define JS_BINARY(name)                         \
  JS_SIMD double name(double, double) noexcept; \
  JS_SIMD float name##f(float, float) noexcept

JS_UNARY(cos);
JS_UNARY(exp);
JS_UNARY(log);
JS_UNARY(sin);
JS_BINARY(pow);

#if __GLIBC_PREREQ(2, 35)
JS_UNARY(acos);
JS_UNARY(acosh);
JS_UNARY(asin);
JS_UNARY(asinh);
JS_UNARY(atan);
JS_UNARY(atanh);
JS_UNARY(cbrt);
JS_UNARY(cosh);
JS_UNARY(erf);
JS_UNARY(erfc);
JS_UNARY(exp2);
JS_UNARY(expm1);
JS_UNARY(log10);
JS_UNARY(log1p);
JS_UNARY(log2);
JS_UNARY(sinh);
JS_UNARY(tan);
JS_UNARY(tanh);
JS_BINARY(atan2);
JS_BINARY(hypot);
#endif

#undef JS_BINARY
#undef JS_UNARY
#undef JS_SIMD
#endif

#endif  // JAXSPLICE_VECTOR_MATH_H_
