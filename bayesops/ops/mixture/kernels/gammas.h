// The negative binomial's log-gamma terms, in float64 and in float32.

#define SHIFT 8.0  // from here on Stirling's series are exact to rounding

// lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2, from q = 1 / x
FUNCTION double lgamma_series(double q) {
    const double t = q * q;
    return q * (1. / 12 + t * (-1. / 360 + t * (1. / 1260 + t * (-1. / 1680
             + t * (1. / 1188 + t * (-691. / 360360 + t * (1. / 156)))))));
}

// digamma(x) - log(x), from q = 1 / x
FUNCTION double digamma_series(double q) {
    const double t = q * q;
    return -0.5 * q + t * (-1. / 12 + t * (1. / 120 + t * (-1. / 252 + t * (1. / 240
                    + t * (-1. / 132 + t * (691. / 32760 + t * (-1. / 12)))))));
}

// x (x + 1) ... (x + 7), whose factors pair up as y, y + 6, y + 10 and y + 12
FUNCTION double rising(double x) {
    const double y = x * (x + 7);
    return y * (720 + y * (252 + y * (28 + y)));
}

FUNCTION double log_rising_slope(double x) {
    const double y = x * (x + 7);
    return (720 + y * (504 + y * (84 + 4 * y))) * (2 * x + 7) / rising(x);
}

// lgamma(c + r) - lgamma(r) and its slope along r, with nothing large cancelling.
FUNCTION double log_gamma_ratio(double c, double r, double* slope) {
    const bool small = r < SHIFT;
    const double a = small ? r + SHIFT : r, inverse_a = 1 / a, inverse_b = 1 / (a + c);
    const double growth = log1p(c * inverse_a);
    double value = (a + c - 0.5) * growth + c * (log(a) - 1);
    value += lgamma_series(inverse_b) - lgamma_series(inverse_a);
    *slope = growth + (digamma_series(inverse_b) - digamma_series(inverse_a));
    if (small) {
        value -= log(rising(r + c)) - log(rising(r));
        *slope -= log_rising_slope(r + c) - log_rising_slope(r);
    }
    return value;
}

// lgamma(x) - (x - 1/2) log(x) + x - log(2 pi) / 2 and its slope, which are small enough for
// float32. From 3 on, the series are exact to its rounding.
FUNCTION float stirling_error(float x, float* slope) {
    float value = 0;
    *slope = 0;
#pragma unroll
    for (int step = 0; step < 3; step++) {
        if (x < 3) {
            const float inverse = 1 / x, growth = log1p(inverse);
            value += fma(x + 0.5f, growth, -1.0f);
            *slope += growth - (x + 0.5f) * inverse / (x + 1);
            x += 1;
        }
    }
    const float q = 1 / x, t = q * q;
    *slope += t * (-1.f / 12 + t * (1.f / 120 + t * (-1.f / 252 + t * (1.f / 240
                 + t * (-1.f / 132 + t * (691.f / 32760))))));
    return value + q * (1.f / 12 + t * (-1.f / 360 + t * (1.f / 1260 + t * (-1.f / 1680
                     + t * (1.f / 1188 + t * (-691.f / 360360))))));
}

// The log-probability of a count whose mean is that count, and its slope along phi. The large
// terms cancel on paper, as in Loader (2000), "Fast and accurate computation of binomial
// probabilities".
FUNCTION float saturated_logp(float c, float phi, float* by_phi) {
    const float r = 1 / phi, at_count = 1 + c * phi;
    float along_sum, along_r, along_c;
    const float errors = stirling_error(c + r, &along_sum) - stirling_error(r, &along_r);
    *by_phi = -0.5f * c / at_count - r * (r * (along_sum - along_r));
    return errors - stirling_error(c, &along_c) - 0.5f * log(6.2831853f * c * at_count);
}
