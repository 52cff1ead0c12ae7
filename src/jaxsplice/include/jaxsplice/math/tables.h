// Polynomials and constants. Written by scripts/math_tables.py.
#ifndef JAXSPLICE_MATH_TABLES_H_
#define JAXSPLICE_MATH_TABLES_H_

#include "numbers.h"

namespace js_math {

template <class Real>
inline constexpr Sum<Real> kLn2{pick<Real>(0x1.62e43p-1f, 0x1.62e42fefa39efp-1),
                                pick<Real>(-0x1.05c61p-29f, 0x1.abc9e3b39803fp-56)};

template <class Real>
inline constexpr Sum<Real> kLog10OfE{pick<Real>(0x1.bcb7b2p-2f, 0x1.bcb7b1526e50ep-2),
                                     pick<Real>(-0x1.5b235ep-27f, 0x1.95355baaafad3p-57)};

template <class Real>
inline constexpr Sum<Real> kThird{pick<Real>(0x1.555556p-2f, 0x1.5555555555555p-2),
                                  pick<Real>(-0x1.555556p-27f, 0x1.5555555555555p-56)};

template <class Real>
inline constexpr Sum<Real> kHalfPi{pick<Real>(0x1.921fb6p+0f, 0x1.921fb54442d18p+0),
                                   pick<Real>(-0x1.777a5cp-25f, 0x1.1a62633145c07p-54)};

// What pi / 2 has beyond kHalfPi<double>.
inline constexpr double kHalfPiRest = -0x1.f1976b7ed8fbcp-110;

// Entry i is 2 / pi, less what makes whole turns of a multiple of 2^(21 i).
inline constexpr Sum<double> kQuarterTurns[] = {{0x1.45f306dc9c883p-1, -0x1.6b01ec5417056p-55},
                                                {0x1.b727220a94fe1p-23, 0x1.d5f47d4d37703p-78},
                                                {0x1.1054a7f09d5f4p-42, 0x1.f534ddc0db629p-96},
                                                {0x1.fc2757d1f534ep-64, -0x1.1f924eb53361ep-119},
                                                {0x1.7d1f534ddc0dbp-84, 0x1.8a5664f10e41p-138}};

// The bits of 2 / pi, with 24 zeros before the binary point.
inline constexpr uint64_t kTwoOverPi[] = {
    0x000000a2f9836e4e, 0x441529fc2757d1f5, 0x34ddc0db6295993c, 0x439041fe5163abde,
    0xbbc561b7246e3a42, 0x4dd2e006492eea09, 0xd1921cfe1deb1cb1, 0x29a73ee88235f52e,
    0xbb4484e99c7026b4, 0x5f7e413991d63983, 0x5339f49c845f8bbd, 0xf9283b1ff897ffde,
    0x05980fef2f118b5a, 0x0a6d1f6d367ecf27, 0xcb09b74f463f669e, 0x5fea2d7527bac7eb,
    0xe5f17b3d0739f78a, 0x5292ea6bfb5fb11f, 0x8d5d0856033046fc};

// exp(x) = 1 + x + x^2 p(x), for |x| <= log(2) / 2.
template <class Real>
JS_STEP Real exp_tail(Real x) {
  if constexpr (kIsFloat<Real>) {
    return polynomial(x, 0x1.fffffcp-2f, 0x1.5554bp-3f, 0x1.55594ep-5f, 0x1.122786p-7f,
                      0x1.698db4p-10f);
  } else {
    return polynomial(x, 0x1p-1, 0x1.5555555555559p-3, 0x1.5555555555542p-5, 0x1.111111110f66cp-7,
                      0x1.6c16c16c20761p-10, 0x1.a01a01aff56cdp-13, 0x1.a01a016dd1d53p-16,
                      0x1.71ddf839ffbd8p-19, 0x1.27e55cbceefep-22, 0x1.af5eda9294495p-26,
                      0x1.1ea4256785836p-29);
  }
}

// atanh(s) = s + s^3 p(s^2), for |s| <= 3 - sqrt(8).
template <class Real>
JS_STEP Real atanh_tail(Real x) {
  if constexpr (kIsFloat<Real>) {
    return polynomial(x, 0x1.55557ap-2f, 0x1.995ed8p-3f, 0x1.31e03cp-3f);
  } else {
    return polynomial(x, 0x1.5555555555594p-2, 0x1.999999997f72ep-3, 0x1.249249423c5aap-3,
                      0x1.c71c51d52a896p-4, 0x1.7466485abee29p-4, 0x1.39a0dec3b57d7p-4,
                      0x1.2f0d55470728ep-4);
  }
}

// atanh(s) = s + s^3 / 3 + s^5 p(s^2), for |s| <= 3 - sqrt(8).
template <class Real>
JS_STEP Real atanh_far_tail(Real x) {
  if constexpr (kIsFloat<Real>) {
    return polynomial(x, 0x1.999a02p-3f, 0x1.2451d4p-3f, 0x1.dfbd08p-4f);
  } else {
    return polynomial(x, 0x1.9999999999995p-3, 0x1.249249249315p-3, 0x1.c71c71c564452p-4,
                      0x1.745d183dec2f9p-4, 0x1.3b135fff9be14p-4, 0x1.112112a37a93cp-4,
                      0x1.de26220f8dd9dp-5, 0x1.eb761d17b89p-5);
  }
}

// sin(x) = x + x^3 p(x^2), for |x| <= pi / 4.
template <class Real>
JS_STEP Real sin_tail(Real x) {
  if constexpr (kIsFloat<Real>) {
    return polynomial(x, -0x1.555544p-3f, 0x1.1106dcp-7f, -0x1.992748p-13f);
  } else {
    return polynomial(x, -0x1.5555555555548p-3, 0x1.111111110f77cp-7, -0x1.a01a019bf7b91p-13,
                      0x1.71de3564945b5p-19, -0x1.ae5e591111ef6p-26, 0x1.5d8f94b7016a8p-33);
  }
}

// cos(x) = 1 + x^2 (-1 / 2 + x^2 p(x^2)), for |x| <= pi / 4.
template <class Real>
JS_STEP Real cos_tail(Real x) {
  if constexpr (kIsFloat<Real>) {
    return polynomial(x, 0x1.55554ap-5f, -0x1.6c0c26p-10f, 0x1.99e6c2p-16f);
  } else {
    return polynomial(x, 0x1.555555555554bp-5, -0x1.6c16c16c1504ap-10, 0x1.a01a019c974c2p-16,
                      -0x1.27e4f7f8c131ap-22, 0x1.1ee9e13d0b8f2p-29, -0x1.8fa980da25145p-37);
  }
}

// atan(x) = x + x^3 p(x^2), for |x| <= 1.
template <class Real>
JS_STEP Real atan_tail(Real x) {
  if constexpr (kIsFloat<Real>) {
    return polynomial(x, -0x1.5554d6p-2f, 0x1.9977dep-3f, -0x1.23022cp-3f, 0x1.b49da6p-4f,
                      -0x1.34c87p-4f, 0x1.60b174p-5f, -0x1.0a9736p-6f, 0x1.7bafep-9f);
  } else {
    return polynomial(x, -0x1.5555555555522p-2, 0x1.9999999995164p-3, -0x1.2492492371733p-3,
                      0x1.c71c717cddaf8p-4, -0x1.745d117d84af6p-4, 0x1.3b13647ab07fcp-4,
                      -0x1.110e4080760efp-4, 0x1.e1bae6ec3e99ep-5, -0x1.ae5b36241ef7bp-5,
                      0x1.82d01d9146ac1p-5, -0x1.5988753a420fdp-5, 0x1.2bf74338df2d6p-5,
                      -0x1.e94e0fe7be15fp-6, 0x1.676c587f5ad2fp-6, -0x1.c60bc9d0a1defp-7,
                      0x1.d59962d2ad472p-8, -0x1.780ee16770454p-9, 0x1.b0f185fa67115p-11,
                      -0x1.3c99bdf631f79p-13, 0x1.b7c55a6d9bcd4p-17);
  }
}

// erf(x) = x + x p(x^2), for |x| <= 1.
template <class Real>
JS_STEP Real erf_tail(Real x) {
  if constexpr (kIsFloat<Real>) {
    return polynomial(x, 0x1.06eba8p-3f, -0x1.81274p-2f, 0x1.ce2d5p-4f, -0x1.b7fe8ep-6f,
                      0x1.542deep-8f, -0x1.a5099ep-11f, 0x1.4c2f4cp-14f);
  } else {
    return polynomial(x, 0x1.06eba8214db68p-3, -0x1.812746b0379b4p-2, 0x1.ce2f21a040a5ep-4,
                      -0x1.b82ce311f49a9p-6, 0x1.565bccf8bd912p-8, -0x1.c02db035571f1p-11,
                      0x1.f9a2ba5a675fap-14, -0x1.f4ca4de40ff53p-17, 0x1.b97ffcd589cc3p-20,
                      -0x1.5c08c58c8dedp-23, 0x1.d7298f0290a9p-27, -0x1.abe1004c263f1p-31);
  }
}

// erf(x) = 1 - exp(p(x - 1)), from 1 to where that rounds to 1.
template <class Real>
JS_STEP Real log_of_erfc(Real x) {
  if constexpr (kIsFloat<Real>) {
    return polynomial(x, -0x1.d97fcp+0f, -0x1.51c99ep+1f, -0x1.afaec8p-1f, -0x1.53a786p-5f,
                      0x1.423d3cp-7f, -0x1.d4edap-10f, 0x1.7290eap-13f);
  } else {
    return polynomial(x, -0x1.d97fbf27aa2a2p+0, -0x1.51c9b0006c199p+1, -0x1.afabc11a31d4fp-1,
                      -0x1.5477f090cf0a6p-5, 0x1.48c9d20436883p-7, -0x1.033f34c18252bp-9,
                      0x1.f1a6dbd99f95dp-13, 0x1.b9fcd2cb75f74p-16, -0x1.c9e1905a137c7p-16,
                      0x1.48d5bec3a813p-17, -0x1.2f92bbeafb4c2p-19, 0x1.42e8c9ebf0fbbp-22,
                      0x1.b48961d288c7p-28, -0x1.cc2adb3522688p-27, 0x1.abd2f4b99fd25p-29,
                      -0x1.83e279816753cp-32, 0x1.2958963512f31p-36);
  }
}

// erfc(x) = exp(-x^2) (1 + t p(2 t - 1)) / (1 + 2 x) for t = x / (x + 3).
template <class Real>
JS_STEP Real erfc_factor(Real x) {
  if constexpr (kIsFloat<Real>) {
    return polynomial(x, 0x1.03148cp-1f, -0x1.8df4dp-1f, 0x1.5d408ap-1f, -0x1.b0fd22p-2f,
                      0x1.79747p-3f, -0x1.86d1e8p-5f, 0x1.870b22p-14f, 0x1.48c7eap-8f,
                      -0x1.04b312p-10f, -0x1.10c892p-11f);
  } else {
    return polynomial(x, 0x1.03148b5f9261dp-1, -0x1.8df4cdbd61a94p-1, 0x1.5d40a2324c5aap-1,
                      -0x1.b0fdddbee46ffp-2, 0x1.79703b43823bap-3, -0x1.86984b2e17222p-5,
                      0x1.23872163c8c3fp-13, 0x1.426c152007d4ap-8, -0x1.2b7898a28d15bp-10,
                      -0x1.b58ad27fa5e8dp-12, 0x1.b202e8ea4b7dep-13, 0x1.6ac339be15a88p-15,
                      -0x1.17b540968e3c9p-15, -0x1.cbd8687a1533ep-18, 0x1.695b96615ad99p-18,
                      0x1.9f39a1bfb40eep-20, -0x1.bc0262c3300d9p-21, -0x1.9bcefdcbe3d2bp-22,
                      0x1.a1a71cd724aeep-24, 0x1.60ced1422c087p-24, -0x1.4f1013518edcp-30,
                      -0x1.6ad8455d077a1p-27, -0x1.0f4329e4a2a8fp-29);
  }
}

}  // namespace js_math

#endif  // JAXSPLICE_MATH_TABLES_H_
