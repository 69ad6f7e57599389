"""Transcendental functions as formulas, each right to a few units in float32's last place.

Unless noted, the polynomials interpolate their functions at Chebyshev points.
"""

import math

from replicasim._ir.formula import Value, number

# log(2) in two parts. The first has few digits, so its products with exponents are exact.
_LOG_2 = 0.693359375, math.log(2) - 0.693359375


def _polynomial(x: Value, *coefficients: float) -> Value:
    """The highest power comes first."""
    total = number(coefficients[0])
    for coefficient in coefficients[1:]:
        total = total.fma(x, coefficient)
    return total


def exp(x: Value) -> Value:
    # Past these bounds the result is 0 or infinite.
    vanishes = x < -104
    x = vanishes.choose(0, (x > 89).choose(89, x))
    n = x.fma(1 / math.log(2), 0.5).floor()
    r = n.fma(-_LOG_2[1], n.fma(-_LOG_2[0], x))
    grown = _polynomial(r, 0.00139261761, 0.00836317307, 0.0416665547, 0.16666577, 0.5, 1, 1)
    # Choosing 0 is far quicker than a product that underflows, as it would for every masked score.
    return vanishes.choose(0, Value("ldexp", grown, n))


def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    scaled = x * subnormal.choose(2.0**24, 1)
    m, n = Value("mantissa", scaled), Value("exponent", scaled) - subnormal.choose(24, 0)
    high = m > math.sqrt(2)
    f, n = high.choose(m * 0.5, m) - 1, n + high
    # log(1 + f) is 2 * atanh(s), and 2 * s is f - s * f. The polynomial is the rest of the series.
    s = f / (f + 2)
    rest = s * s * _polynomial(s * s, 2 / 9, 2 / 7, 2 / 5, 2 / 3)
    result = n.fma(_LOG_2[0], n.fma(_LOG_2[1], s.fma(rest - f, f)))
    edge = x.equals(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(result, edge)


def sigmoid(x: Value) -> Value:
    return 1 / (exp(-x) + 1)


def tanh(x: Value) -> Value:
    coefficients = -0.00609671416, 0.020997179, -0.0538509096, 0.133327697, -0.333333289, 1
    near = x * _polynomial(x * x, *coefficients)
    far = 1 - 2 / (exp(2 * abs(x)) + 1)
    return (abs(x) < 0.625).choose(near, (x < 0).choose(-far, far))


def _erfc(x: Value, gauss: Value) -> Value:
    """For `x >= 0`, given `exp(-x * x)`."""
    t = 2 / (x + 2)
    high = 0.0174617486, -0.0585361148, 0.00371356156, 0.111590935, -0.0515668815
    low = -0.203195836, 0.0851441849, 0.586850517, 0.779018873, 0.569408734
    return t * _polynomial(t - 0.58, *high, *low) * gauss


def erf(x: Value) -> Value:
    high = 7.87587511e-05, -0.00080168643, 0.00518908743
    near = x * _polynomial(x * x, *high, -0.026854212, 0.112835947, -0.376126267, 1.12837917)
    far = 1 - _erfc(abs(x), exp(-(x * x)))
    return (abs(x) < 1).choose(near, (x < 0).choose(-far, far))


def normal(x: Value) -> tuple[Value, Value]:
    """The standard normal distribution function, and its density."""
    square = x * x
    gauss = exp(square * -0.5)
    # The tail would magnify what squaring rounds off.
    lost = (square < math.inf).choose(x.fma(x, -square), 0)
    gauss = gauss.fma(lost * -0.5, gauss)
    tail = 0.5 * _erfc(abs(x) * math.sqrt(0.5), gauss)
    return (x < 0).choose(tail, 1 - tail), gauss * (1 / math.sqrt(2 * math.pi))
