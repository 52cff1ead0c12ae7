"""Computes the polynomials and constants of the vectorising <cmath>, and writes their header.

uv run --with mpmath scripts/math_tables.py && make format
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import mpmath as mp

mp.mp.prec = 1400  # The largest double needs 1,200 bits of 2/pi.
HEADER = Path(__file__).parents[1] / "src/jaxsplice/include/jaxsplice/math/tables.h"
FLOAT, DOUBLE = 24, 53
Real = Callable[[mp.mpf], mp.mpf]


@dataclass(frozen=True)
class Fit:
    """A polynomial for `function` on [low, high]. `weight` is what its error costs at a point."""

    name: str
    meaning: str
    function: Real
    weight: Real
    low: float
    high: tuple[float, float]  # For float and for double, as is `terms`.
    terms: tuple[int, int]


def over_root(function: Real) -> Real:
    return lambda z: function(mp.sqrt(z))


def erfc_factor(u: mp.mpf) -> mp.mpf:
    a = 3 * (1 + u) / (1 - u)
    return ((1 + 2 * a) * mp.erfc(a) * mp.exp(a * a) - 1) * (a + 3) / a


FITS = [
    Fit(
        "exp_tail",
        "exp(x) = 1 + x + x^2 p(x), for |x| <= log(2) / 2",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: abs(x) / mp.exp(x),
        -0.3467,
        (0.3467, 0.3467),
        (5, 11),
    ),
    Fit(
        "atanh_tail",
        "atanh(s) = s + s^3 p(s^2), for |s| <= 3 - sqrt(8)",
        over_root(lambda s: (mp.atanh(s) - s) / s**3),
        lambda z: z,
        0,
        (0.02944, 0.02944),
        (3, 7),
    ),
    Fit(
        "atanh_far_tail",
        "atanh(s) = s + s^3 / 3 + s^5 p(s^2), for |s| <= 3 - sqrt(8)",
        over_root(lambda s: (mp.atanh(s) - s - s**3 / 3) / s**5),
        lambda z: z * z,
        0,
        (0.02944, 0.02944),
        (3, 8),
    ),
    Fit(
        "sin_tail",
        "sin(x) = x + x^3 p(x^2), for |x| <= pi / 4",
        over_root(lambda x: (mp.sin(x) - x) / x**3),
        lambda z: z,
        0,
        (0.623, 0.617),
        (3, 6),
    ),
    Fit(
        "cos_tail",
        "cos(x) = 1 + x^2 (-1 / 2 + x^2 p(x^2)), for |x| <= pi / 4",
        over_root(lambda x: (mp.cos(x) - 1 + x * x / 2) / x**4),
        lambda z: z * z,
        0,
        (0.623, 0.617),
        (3, 6),
    ),
    Fit(
        "atan_tail",
        "atan(x) = x + x^3 p(x^2), for |x| <= 1",
        over_root(lambda x: (mp.atan(x) - x) / x**3),
        lambda z: z,
        0,
        (1, 1),
        (8, 20),
    ),
    Fit(
        "erf_tail",
        "erf(x) = x + x p(x^2), for |x| <= 1",
        over_root(lambda x: mp.erf(x) / x - 1),
        lambda z: 1,
        0,
        (1, 1),
        (7, 12),
    ),
    Fit(
        "log_of_erfc",
        "erf(x) = 1 - exp(p(x - 1)), from 1 to where that rounds to 1",
        lambda t: mp.log(mp.erfc(t + 1)),
        lambda t: mp.erfc(t + 1),
        0,
        (3, 5),
        (7, 17),
    ),
    Fit(
        "erfc_factor",
        "erfc(x) = exp(-x^2) (1 + t p(2 t - 1)) / (1 + 2 x) for t = x / (x + 3)",
        erfc_factor,
        lambda u: (1 + u) / 2,
        -1,
        (0.55, 0.81),
        (10, 23),
    ),
]


def rounded(value: mp.mpf, bits: int) -> mp.mpf:
    with mp.workprec(bits):
        return +value


@mp.workprec(300)
def coefficients(fit: Fit, high: float, terms: int, bits: int) -> list[mp.mpf]:
    """Weighted least squares at Chebyshev's points. Later terms make up for each one's rounding."""
    count = 6 * terms
    angles = (mp.pi * (k + 0.5) / count for k in range(count))
    points = [fit.low + (high - fit.low) * (1 + mp.cos(angle)) / 2 for angle in angles]
    weights = [fit.weight(x) for x in points]
    left = mp.matrix([w * fit.function(x) for x, w in zip(points, weights, strict=True)])
    powers = mp.matrix(
        [[w * x**k for k in range(terms)] for x, w in zip(points, weights, strict=True)]
    )
    found = []
    for k in range(terms):
        rest = powers[:, k:]
        found.append(rounded(mp.lu_solve(rest.T * rest, rest.T * left)[0], bits))
        left -= powers[:, k] * found[-1]
    error = mp.norm(left, mp.inf) * 2**bits
    print(f"{fit.name}, {bits} bits: off by {float(error):.3f} units in the last place")
    return found


def literal(value: mp.mpf, bits: int = DOUBLE) -> str:
    digits, _, exponent = float(rounded(value, bits)).hex().partition("p")
    return f"{digits.rstrip('0').rstrip('.')}p{exponent}{'f' * (bits == FLOAT)}"


def pieces(value: mp.mpf, count: int, bits: int = DOUBLE) -> list[str]:
    """Numbers of `bits` bits whose sum is the value."""
    first = rounded(value, bits)
    return [literal(first, bits), *(pieces(value - first, count - 1, bits) if count > 1 else [])]


def polynomial(fit: Fit) -> str:
    single, double = (
        ", ".join(literal(each, bits) for each in coefficients(fit, high, terms, bits))
        for high, terms, bits in zip(fit.high, fit.terms, (FLOAT, DOUBLE), strict=True)
    )
    return (
        f"// {fit.meaning}.\ntemplate <class Real>\nJS_STEP Real {fit.name}(Real x) {{\n"
        f"if constexpr (kIsFloat<Real>) {{ return polynomial(x, {single}); }}"
        f" else {{ return polynomial(x, {double}); }}\n}}\n"
    )


def constant(name: str, value: mp.mpf) -> str:
    high, low = zip(pieces(value, 2, FLOAT), pieces(value, 2), strict=True)
    parts = ", ".join(f"pick<Real>({', '.join(each)})" for each in (high, low))
    return f"template <class Real>\ninline constexpr Sum<Real> {name}{{{parts}}};\n"


def quarter_turns(shift: int) -> str:
    scaled = 2**shift * 2 / mp.pi
    return f"{{{', '.join(pieces((scaled - 4 * mp.nint(scaled / 4)) / 2**shift, 2))}}}"


def header() -> str:
    bits = int(mp.ldexp(2 / mp.pi, 64 * 19 - 24))
    words = [f"{bits >> 64 * (18 - k) & 2**64 - 1:#018x}" for k in range(19)]
    constants = {
        "kLn2": mp.ln2,
        "kLog10OfE": 1 / mp.ln10,
        "kThird": mp.mpf(1) / 3,
        "kHalfPi": mp.pi / 2,
    }
    return "\n".join(
        [
            "// Polynomials and constants. Written by scripts/math_tables.py.",
            "#ifndef JAXSPLICE_MATH_TABLES_H_\n#define JAXSPLICE_MATH_TABLES_H_\n",
            '#include "numbers.h"\n\nnamespace js_math {\n',
            *(constant(name, +value) for name, value in constants.items()),
            "// What pi / 2 has beyond kHalfPi<double>.",
            f"inline constexpr double kHalfPiRest = {pieces(mp.pi / 2, 3)[2]};\n",
            "// Entry i is 2 / pi, less what makes whole turns of a multiple of 2^(21 i).",
            "inline constexpr Sum<double> kQuarterTurns[] = {"
            + ", ".join(quarter_turns(21 * k) for k in range(5))
            + "};\n",
            "// The bits of 2 / pi, with 24 zeros before the binary point.",
            f"inline constexpr uint64_t kTwoOverPi[] = {{{', '.join(words)}}};\n",
            *map(polynomial, FITS),
            "}  // namespace js_math\n\n#endif  // JAXSPLICE_MATH_TABLES_H_\n",
        ]
    )


if __name__ == "__main__":
    HEADER.write_text(header())
