// The mixture likelihood and its partials, in log space and in float64 whatever `real` is.
//
// A launch handles `samples` samples, from `first` on. Inputs and outputs are indexed by
// first + s, and scratch arrays by s. A group takes `tile` genes of one row.
// The host defines OVERDISPERSED.

// Each row of `profiles` describes one source of one sample.
enum { PEAK, LOG_TOTAL, LOG_WEIGHT, PROFILE_COLUMNS };
// Each row of `sums` is one tile's. OTHER is the reads, or the slope along the exposure.
enum { LOGP, OTHER, FIRST_SLOPE };

#undef RESIDENT_GROUPS
#define RESIDENT_GROUPS 3  // the most without spills
#define SHIFT 8.0  // from here on Stirling's series are exact to rounding
#define STEEPEST 1e300  // a zero weight's true slope can overflow

// There are fewer than 2^31 groups, and a 64-bit division is a slow call that spills registers.
FUNCTION i64 group_row(i64 tiles) { return (int)GROUP_INDEX / (int)tiles; }

FUNCTION double read_count(GLOBAL const void* counts, i64 kind, i64 at) {
    if (kind == 0) return ((GLOBAL const double*)counts)[at];
    if (kind == 1) return ((GLOBAL const float*)counts)[at];
    if (kind == 2) return (double)((GLOBAL const i64*)counts)[at];
    return ((GLOBAL const int*)counts)[at];
}

// `products` holds latents @ basis, and is null without them.
FUNCTION double logit(GLOBAL const real* offset, i64 offset_row, GLOBAL const real* products,
                      i64 row, i64 g) {
    return (double)offset[offset_row + g] + (products ? (double)products[row + g] : 0.0);
}

FUNCTION double log_share(GLOBAL const double* profile, double value) {
    return (value - profile[PEAK]) - profile[LOG_TOTAL];
}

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

FUNCTION double log_factorial(double c) {
    const bool small = c < SHIFT;
    const double x = c + (small ? 1 + SHIFT : 1);
    const double value = (x - 0.5) * log(x) - x + 0.91893853320467274 + lgamma_series(1 / x);
    return c == 0 ? 0 : small ? value - log(rising(c + 1)) : value;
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

// The largest logit of each tile, and the sum of exp(logit - largest).
KERNEL softmax_tiles(GLOBAL const real* offset, i64 offset_sample, i64 offset_source,
                     GLOBAL const real* products, GLOBAL double* tile_totals, i64 first,
                     i64 sources, i64 genes, i64 tile, i64 tiles) {
    SHARED double scratch[SCRATCH];
    const i64 row = group_row(tiles), start = (GROUP_INDEX - row * tiles) * tile;
    const i64 end = smaller(start + tile, genes);
    const i64 origin = (first + row / sources) * offset_sample + row % sources * offset_source;

    double peak = -INF, total = 0;
    for (i64 g = start + THREAD; g < end; g += GROUP)
        peak = fmax(peak, logit(offset, origin, products, row * genes, g));
    peak = group_max(scratch, peak);
    const double level = peak == -INF ? 0 : peak;
    for (i64 g = start + THREAD; g < end; g += GROUP)
        total += exp(logit(offset, origin, products, row * genes, g) - level);
    total = group_sum(scratch, total);
    if (THREAD == 0) {
        tile_totals[2 * GROUP_INDEX] = peak;
        tile_totals[2 * GROUP_INDEX + 1] = total;
    }
}

// `distinct` rows have tile totals: only one sample's do, if all samples have the same profiles.
KERNEL softmax_rows(GLOBAL const double* tile_totals, i64 distinct, GLOBAL const real* weights,
                    GLOBAL double* profiles, i64 first, i64 samples, i64 sources, i64 tiles) {
    FOR_EACH(row, samples * sources) {
        const i64 at = 2 * (row % distinct * tiles);
        double peak = -INF, total = 0;
        for (i64 t = 0; t < tiles; t++) peak = fmax(peak, tile_totals[at + 2 * t]);
        for (i64 t = 0; t < tiles; t++)
            total += tile_totals[at + 2 * t + 1] * exp(tile_totals[at + 2 * t] - peak);
        profiles[row * PROFILE_COLUMNS + PEAK] = peak;
        profiles[row * PROFILE_COLUMNS + LOG_TOTAL] = log(total);
        profiles[row * PROFILE_COLUMNS + LOG_WEIGHT] = log((double)weights[first * sources + row]);
    }
}

// The slope of logp along the mixture w is pulls * exp(-levels). The level is log(w) where there
// are reads, so that neither factor overflows. Without gradients both arrays are null.
KERNEL likelihood_tiles(GLOBAL const void* counts, i64 count_kind, GLOBAL const real* offset,
                        i64 offset_sample, i64 offset_source, GLOBAL const real* products,
                        GLOBAL const double* profiles, GLOBAL const real* dispersion,
                        i64 dispersion_sample, i64 dispersion_gene, GLOBAL const real* exposure,
                        i64 log_jacobian, GLOBAL double* levels, GLOBAL double* pulls,
                        GLOBAL double* by_dispersion, GLOBAL double* sums, i64 first, i64 sources,
                        i64 genes, i64 tile, i64 tiles) {
    SHARED double scratch[SCRATCH];
    const i64 s = group_row(tiles), start = (GROUP_INDEX - s * tiles) * tile;
    const i64 end = smaller(start + tile, genes), origin = (first + s) * offset_sample;
    sums += GROUP_INDEX * (FIRST_SLOPE + sources);
#if OVERDISPERSED
    const double depth = exposure[first + s], log_depth = log(depth);
#endif

    double logp = 0, other = 0;
    for (i64 g = start + THREAD; g < end; g += GROUP) {
        double top = -INF, total = 0;
        for (i64 j = 0, row = s * sources; j < sources; j++, row++) {
            GLOBAL const double* profile = profiles + row * PROFILE_COLUMNS;
            const double z = logit(offset, origin + j * offset_source, products, row * genes, g);
            const double term = profile[LOG_WEIGHT] + log_share(profile, z);
            if (term == -INF) continue;
            const double ratio = exp(-fabs(term - top));
            total = term > top ? total * ratio + 1 : total + ratio;
            top = fmax(top, term);
        }
        const double log_w = top + log(total);
        const double c = read_count(counts, count_kind, (first + s) * genes + g);
        double term = log_w != log_w ? log_w : -log_factorial(c);
        bool possible = !(c < 0);
#if OVERDISPERSED
        double phi = dispersion[(first + s) * dispersion_sample + g * dispersion_gene], along_r;
        possible = possible && !(phi <= 0);
        phi = phi < 1e-30 ? 1e-30 : phi > 1e300 ? 1e300 : phi;
        // With x = mean * phi, `damping` is 1 / (1 + x) and `up` is log(1 + x).
        const double r = 1 / phi, log_x = log_w + log_depth + log(phi);
        const double near = exp(-fabs(log_x)), bend = log1p(near), inverse = 1 / (1 + near);
        const double up = fmax(log_x, 0.0) + bend, damping = (log_x > 0 ? near : 1) * inverse;
        const double damped_mean = r * (log_x > 0 ? 1 : near) * inverse;
        term += log_gamma_ratio(c, r, &along_r) - r * up;
        if (c != 0) term += c * (fmin(log_x, 0.0) - bend);
        const double reads = c * damping + log_jacobian, residual = c * damping - damped_mean;
        const double pull = reads != 0 ? residual + log_jacobian : -depth * damping;
        other += depth == 0 ? -exp(log_w) : residual / depth;
        if (by_dispersion) by_dispersion[s * genes + g] = r * (r * (up - along_r) + residual);
#else
        if (c != 0) term += c * log_w;
        const double reads = c + log_jacobian, pull = reads;
        other += c;
#endif
        if (log_jacobian) term += log_w;
        logp += possible ? term : -INF;
        if (pulls) {
            levels[s * genes + g] = reads != 0 ? log_w : 0;
            pulls[s * genes + g] = pull;
        }
    }
    logp = group_sum(scratch, logp);
    other = group_sum(scratch, other);
    if (THREAD == 0) {
        sums[LOGP] = logp;
        sums[OTHER] = other;
    }

    for (i64 j = 0, row = s * sources; j < (pulls ? sources : 0); j++, row++) {
        double slope = 0;
        for (i64 g = start + THREAD; g < end; g += GROUP) {
            const double z = logit(offset, origin + j * offset_source, products, row * genes, g);
            const double log_p = log_share(profiles + row * PROFILE_COLUMNS, z);
            slope += pulls[s * genes + g] * exp(log_p - levels[s * genes + g]);
        }
        slope = group_sum(scratch, slope);
        if (THREAD == 0) sums[FIRST_SLOPE + j] = slope;
    }
}

// One thread for each source of a sample, and one more for the sample itself. It leaves in
// `slopes` the slope along each weight, then the cotangent, or zeros for an impossible sample.
KERNEL likelihood_rows(GLOBAL const double* sums, GLOBAL const real* weights,
                       GLOBAL const real* exposure, GLOBAL const real* cotangent,
                       i64 log_jacobian, GLOBAL real* out, GLOBAL real* by_weights,
                       GLOBAL real* by_exposure, GLOBAL double* slopes, i64 first, i64 samples,
                       i64 sources, i64 genes, i64 tiles) {
    const i64 width = FIRST_SLOPE + sources;
    FOR_EACH(i, samples * (sources + 1)) {
        const i64 s = i / (sources + 1), j = i % (sources + 1), sample = first + s;
        const i64 column = j < sources ? FIRST_SLOPE + j : OTHER;
        if (j < sources && !cotangent) continue;
        double logp = log_jacobian ? log((double)genes) / 2 : 0, total = 0;
        for (i64 t = s * tiles; t < (s + 1) * tiles; t++) {
            logp += sums[t * width + LOGP];
            total += sums[t * width + column];
        }
        for (i64 k = 0; k < sources; k++)
            if (weights[sample * sources + k] < 0) logp = -INF;
        if (OVERDISPERSED && exposure[sample] < 0) logp = -INF;

        const bool possible = logp != -INF;
        const double scale = possible && cotangent ? cotangent[sample] : 0;
        total = !possible ? 0 : total > STEEPEST ? STEEPEST : total;
        if (j < sources) {
            if (by_weights) by_weights[sample * sources + j] = (real)(scale * total);
        } else {
            out[sample] = (real)(OVERDISPERSED ? logp : logp + log_factorial(total));
            if (by_exposure) by_exposure[sample] = (real)(scale * total);
        }
        slopes[i] = j < sources ? total : scale;
    }
}

// The cotangents of the logits go to `by_logits`, which may be `products` itself, and to
// `by_offset` if each sample has its own. `by_dispersion` is scaled in place, or into `own`.
KERNEL pull_back(GLOBAL const real* offset, i64 offset_sample, i64 offset_source,
                 GLOBAL const real* products, GLOBAL const double* profiles,
                 GLOBAL const real* weights, GLOBAL const double* levels,
                 GLOBAL const double* pulls, GLOBAL const double* slopes, GLOBAL real* by_logits,
                 GLOBAL real* by_offset, GLOBAL double* by_dispersion, GLOBAL real* own,
                 i64 first, i64 sources, i64 genes, i64 tile, i64 tiles) {
    const i64 s = group_row(tiles), start = (GROUP_INDEX - s * tiles) * tile;
    const i64 end = smaller(start + tile, genes), origin = (first + s) * offset_sample;
    slopes += s * (sources + 1);
    const double scale = slopes[sources];
    const i64 wanted_sources = by_logits || by_offset ? sources : 0;

    for (i64 g = start + THREAD; g < end; g += GROUP) {
        const i64 at = s * genes + g;
        const double level = levels[at], pull = pulls[at];
        for (i64 j = 0, row = s * sources; j < wanted_sources; j++, row++) {
            const double z = logit(offset, origin + j * offset_source, products, row * genes, g);
            const double log_p = log_share(profiles + row * PROFILE_COLUMNS, z);
            const double gain = scale * weights[first * sources + row];
            const double slope = pull * exp(log_p - level) - slopes[j] * exp(log_p);
            const real value = (real)(gain == 0 ? 0 : gain * slope);
            if (by_logits) by_logits[row * genes + g] = value;
            if (by_offset) by_offset[(first * sources + row) * genes + g] = value;
        }
        if (by_dispersion) {
            const double value = scale == 0 ? 0 : scale * by_dispersion[at];
            if (own) own[first * genes + at] = (real)value;
            else by_dispersion[at] = value;
        }
    }
}
