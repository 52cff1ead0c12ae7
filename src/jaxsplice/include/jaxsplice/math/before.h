// Read before the system's header. C++ libraries write their overloads for float with these
// builtins, which no definition can replace.
#if defined(JS_VECTOR_MATH) && !defined(JAXSPLICE_MATH_BEFORE_H_)
#define JAXSPLICE_MATH_BEFORE_H_

#define __builtin_acosf ::acosf
#define __builtin_acoshf ::acoshf
#define __builtin_asinf ::asinf
#define __builtin_asinhf ::asinhf
#define __builtin_atanf ::atanf
#define __builtin_atan2f ::atan2f
#define __builtin_atanhf ::atanhf
#define __builtin_cbrtf ::cbrtf
#define __builtin_cosf ::cosf
#define __builtin_coshf ::coshf
#define __builtin_erff ::erff
#define __builtin_erfcf ::erfcf
#define __builtin_expf ::expf
#define __builtin_exp2f ::exp2f
#define __builtin_expm1f ::expm1f
#define __builtin_hypotf ::hypotf
#define __builtin_logf ::logf
#define __builtin_log10f ::log10f
#define __builtin_log1pf ::log1pf
#define __builtin_log2f ::log2f
#define __builtin_powf ::powf
#define __builtin_sinf ::sinf
#define __builtin_sinhf ::sinhf
#define __builtin_tanf ::tanf
#define __builtin_tanhf ::tanhf

#endif  // JAXSPLICE_MATH_BEFORE_H_
