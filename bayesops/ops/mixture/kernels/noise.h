// One count's term of logp, and its slopes.
#include "gammas.h"

// In float32 each term is a deviance from the saturated model: see noise.py.
#define BY_DEVIANCE SINGLE

// log(top / bottom), which near 1 keeps its digits by using their difference.
FUNCTION real log_of_quotient(real top, real bottom, real difference) {
    const bool near = 2 * fabs(difference) < bottom;
    const real small = log1p((near ? difference : 0) / bottom);
    return near ? small : log(top / bottom);
}

// log(1 + q) - q, given that logarithm. Near 0 it is a series in y, since the log is 2 atanh(y).
FUNCTION float log1p_less_argument(float q, float logarithm) {
    const float y = q / (2 + q), t = y * y;
    const float tail = t * (2.f / 3 + t * (2.f / 5 + t * (2.f / 7 + t * (2.f / 9 + t * (2.f / 11)))));
    return fabs(y) < 0.2f ? y * (tail - q) : logarithm - q;
}

// The term is NaN outside the range. The count's mean is `depth` times w, and `residual` is the
// term's slope along the logarithm of that mean.
FUNCTION real noise(real c, real w, real phi, real depth, bool is_poisson, bool log_jacobian,
                    real* u, real* residual, real* by_phi) {
    const real mean = w * depth, excess = fma(w, depth, -c), x = mean * phi, t = 1 + x;
    const bool in_range = (w > LEAST_MIXTURE || (c == 0 && !log_jacobian)) && c < LARGEST &&
                          phi > 1 / LARGEST && phi < LARGEST;
    real term;
    *residual = NOISE ? -excess / t : -excess;
    if (NOISE == NO_DISPERSION && BY_DEVIANCE) {
        // Near a fit a multinomial's u is close to the reads, so it is kept less the reads.
        term = c == 0 ? -mean : c * log_of_quotient(mean, c, excess) - excess;
        *u = c == 0 ? -depth : -excess / w;
    } else if (NOISE == NO_DISPERSION) {
        term = c == 0 ? 0 : c * log(is_poisson ? mean : w);
        *u = c == 0 ? 0 : c / w;
        if (is_poisson) {
            term -= mean;
            *u -= depth;
        }
    } else {
        const real r = 1 / phi;
        *u = (c == 0 ? -depth : *residual) / (c == 0 ? t : w);
        if (BY_DEVIANCE) {
            const real at_count = 1 + c * phi, up = log_of_quotient(t, at_count, excess * phi);
            term = (c == 0 ? 0 : c * log_of_quotient(mean * at_count, c * t, excess)) - up / phi;
            if (NOISE == OWN_GAMMAS) {
                float along_phi = 0;
                if (c != 0) term += saturated_logp(c, phi, &along_phi);
                *by_phi = along_phi - r * (r * log1p_less_argument(*residual * phi, -up));
            }
        } else {
            const real up = log1p(x);
            term = -r * up - (c == 0 ? 0 : c * log1p(1 / x));
            if (NOISE == OWN_GAMMAS) {
                double along_r;
                term += log_gamma_ratio(c, r, &along_r);
                *by_phi = r * (r * (up - along_r) + *residual);
            }
        }
    }
    if (log_jacobian) {
        term += log(w);
        *u += 1 / w;
    }
    return in_range ? term : NOT_A_NUMBER;
}
