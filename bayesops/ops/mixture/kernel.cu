// The mixture likelihood and its partials.
//
// With e = exp(logits), Z its sum over genes, w the mixture and u the slope of logp along w,
//
//     w = sum_j gain_j e_j,    gain_j = weight_j / Z_j,    slope_j = (e_j . u) / Z_j,
//
// and the cotangent of the logits is gain_j e_j (u - slope_j). So there are three sums over genes,
// each of which needs the one before. `likelihood` has a phase for each. If a sample's e fits in
// shared memory, one launch runs all three. Otherwise each is a launch that computes e afresh, and
// the cotangent's two terms are added apart, so that the counts are still read only once.
//
// Without `normalize`, gain_j is the weight and the cotangent has no slope_j. Z then only tells
// whether a sample is in range.
//
// With a mask, the multinomial and the log-determinant use w / W, where W is the sum of w over the
// kept cells: see masks.py. The first phase then also sums e over those cells.
//
// A sample that leaves the range of `real` is `troubled`, and is left to `in_log_space`.
//
// A launch handles `samples` samples, from `first` on. Inputs and outputs are indexed by first + s,
// and scratch arrays by s. A group takes `span` genes of `block` samples. The host defines NOISE
// and POOL_BYTES. An absent array is null, and with `takes_profiles` the offset holds probabilities.

// NOISE. Without a dispersion the counts are Poisson if there is an exposure, or else multinomial.
enum { NO_DISPERSION, KNOWN_GAMMAS, OWN_GAMMAS };
enum { TOTALS = 1, SLOPES = 2, PULL_BACK = 4 };  // phases
enum { FACTORIALS, GAMMAS, SATURATED, READS, POSITIVE, KEPT, TERMS };  // as in layout.py
enum { LOGP, BY_EXPOSURE, SUMS };  // each tile's `sums`

#undef RESIDENT_GROUPS
#define RESIDENT_GROUPS 2
#define SINGLE (sizeof(real) == 4)
// In float32 each term is a deviance from the saturated model: see noise.py.
#define BY_DEVIANCE (SINGLE && NOISE != OWN_GAMMAS)
// Inside these bounds nothing overflows, or loses digits to underflow.
#define LARGEST (SINGLE ? 1e12 : 1e30)
#define WIDEST_TOTAL (SINGLE ? 1e12 : 1e90)
#define LEAST_SHARE (SINGLE ? 1e-6 : 1e-30)  // of w, in the kept cells
#define LEAST_MIXTURE ((real)(SINGLE ? 1e-13 : 1e-120))
#define STEEPEST (SINGLE ? 2e37 : 1e300)  // a zero weight's true slope can overflow
#define NOT_A_NUMBER (INF - INF)
#define SHIFT 8.0  // from here on Stirling's series are exact to rounding

FUNCTION double read_count(GLOBAL const void* counts, i64 kind, i64 at) {
    if (kind == 0) return ((GLOBAL const double*)counts)[at];
    if (kind == 1) return ((GLOBAL const float*)counts)[at];
    if (kind == 2) return (double)((GLOBAL const i64*)counts)[at];
    return ((GLOBAL const int*)counts)[at];
}

FUNCTION bool is_kept(GLOBAL const void* mask, i64 at) {
    return !mask || ((GLOBAL const unsigned char*)mask)[at];
}

// One entry of latents @ basis, given the source's latents and the gene's column of the basis.
FUNCTION real latent_logit(GLOBAL const real* latents, GLOBAL const real* loadings, int rank,
                           i64 genes) {
    real logit = 0;
    for (int k = 0; k < rank; k++) logit += latents[k] * loadings[k * genes];
    return logit;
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

// log(top / bottom), which near 1 keeps its digits by using their difference.
FUNCTION real log_of_quotient(real top, real bottom, real difference) {
    const bool near = 2 * fabs(difference) < bottom;
    const real small = log1p((near ? difference : 0) / bottom);
    return near ? small : log(top / bottom);
}

// One count's term of logp, or NaN outside the range. Its mean is `depth` times w, and `residual`
// is the term's slope along the logarithm of that mean.
FUNCTION double noise(double count, real w, real phi, real depth, bool is_poisson,
                      bool log_jacobian, real* u, real* residual, real* by_phi) {
    const real c = (real)count, mean = w * depth, excess = fma(w, depth, -c);
    const real x = mean * phi, t = 1 + x;
    const bool in_range = (w > LEAST_MIXTURE || (c == 0 && !log_jacobian)) && c < (real)LARGEST &&
                          phi > (real)(1 / LARGEST) && phi < (real)LARGEST;
    double term;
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
        *u = c == 0 ? -depth / t : *residual / w;
        if (BY_DEVIANCE) {
            const real at_count = 1 + c * phi;
            const real odds = c == 0 ? 0 : c * log_of_quotient(mean * at_count, c * t, excess);
            term = odds - log_of_quotient(t, at_count, excess * phi) / phi;
        } else {
            const double exact_mean = (double)w * depth, exact_x = exact_mean * phi;
            const double r = 1 / (double)phi, up = log1p(exact_x);
            term = -r * up - (c == 0 ? 0 : count * log1p(1 / exact_x));
            if (NOISE == OWN_GAMMAS) {
                double along_r;
                term += log_gamma_ratio(count, r, &along_r);
                *by_phi = (real)(r * (r * (up - along_r) + (count - exact_mean) / (1 + exact_x)));
            }
        }
    }
    if (log_jacobian) {
        term += log(w);
        *u += 1 / w;
    }
    return in_range ? term : NOT_A_NUMBER;
}

// For each source, the sum over a tile of e (times u), and then of that times each row of the
// basis. A few lanes share each sum, and only their short runs are added up in `real`.
FUNCTION void sum_moments(IN_SHARED double* scratch, IN_SHARED const real* e,
                          IN_SHARED const real* u, bool times_u, GLOBAL const real* basis,
                          i64 basis_source, i64 genes, int length, int span, int sources,
                          int columns, GLOBAL double* out) {
    const int lanes = sources * columns <= GROUP / 32 ? 32 : 16, lane = THREAD & (lanes - 1);
    for (int done = 0; done < sources * columns; done += GROUP / lanes) {
        const int at = done + THREAD / lanes, j = at / columns, k = at % columns - 1;
        real part = 0;
        for (int g = lane; g < (j < sources ? length : 0); g += lanes) {
            const real term = times_u ? e[j * span + g] * u[g] : e[j * span + g];
            part += k < 0 ? term : term * basis[j * basis_source + k * genes + g];
        }
        scratch[THREAD] = part;
        SYNC();
        if (lane == 0 && j < sources) {
            double total = 0;
            for (int i = 0; i < lanes; i++) total += scratch[THREAD + i];
            out[at] = total;
        }
        SYNC();
    }
}

FUNCTION double over_tiles(GLOBAL const double* parts, int tiles, int step) {
    double total = 0;
    for (int t = 0; t < tiles; t++) total += parts[(i64)t * step];
    return total;
}

// `totals` and `dots` are (samples, tiles, sources, columns): the moments of e, and of e u.
// `kept_totals` is (samples, tiles, sources): the sums of e over the kept cells, if w is divided by W.
// `products` holds latents @ basis if the rank is too high to do that here, and `rank` is then 0.
// `by_offset` and `by_dispersion` have a row for each block, or for each sample if it has its own.
// `by_logits` may be `products` itself.
KERNEL likelihood(GLOBAL const real* weights, GLOBAL const real* offset, GLOBAL const real* latents,
                  GLOBAL const real* basis, GLOBAL const real* products,
                  GLOBAL const real* dispersion, GLOBAL const real* exposure,
                  GLOBAL const void* counts, GLOBAL const void* mask, GLOBAL const double* terms,
                  GLOBAL const real* cotangent, GLOBAL double* by_offset,
                  GLOBAL double* by_dispersion, GLOBAL real* by_logits, i64 first, i64 samples,
                  i64 block, i64 source_count, i64 genes, i64 rank, i64 offset_sample,
                  i64 offset_source, i64 basis_source, i64 dispersion_sample, i64 dispersion_gene,
                  i64 count_kind, i64 log_jacobian, i64 takes_profiles, i64 normalize,
                  i64 column_count, GLOBAL const i64* troubled, GLOBAL double* kept_totals,
                  GLOBAL double* totals, GLOBAL double* dots, GLOBAL double* sums, i64 span_length,
                  i64 tile_count, i64 phases) {
    SHARED double scratch[SCRATCH];
    SHARED real e[POOL_BYTES / sizeof(real)];
    // A 64-bit division is a slow call that spills registers.
    const int sources = source_count, columns = column_count, span = span_length, tiles = tile_count;
    const int row = (int)GROUP_INDEX / tiles, tile = (int)GROUP_INDEX % tiles;
    const i64 start = (i64)tile * span, begin = row * block, end = smaller(begin + block, samples);
    const int length = smaller(span, genes - start), width = sources * columns;
    IN_SHARED real* gain = e + sources * span;
    IN_SHARED real* slope = gain + sources;
    IN_SHARED real* u = slope + sources;
    IN_SHARED real* by_phi = u + span;
#define DISPERSION(g) dispersion[sample * dispersion_sample + (start + (g)) * dispersion_gene]
#define LATENT_LOGIT(j, g)                                                                    \
    (products ? products[(s * sources + (j)) * genes + start + (g)]                           \
              : latent_logit(latents + (sample * sources + (j)) * rank,                       \
                             basis + (j) * basis_source + start + (g), (int)rank, genes))

    // Whether this launch adds the term with u, and the term with the slopes.
    bool adds_u = (phases & SLOPES) && (phases & PULL_BACK || !by_logits);
    const bool adds_slopes = normalize && (phases & PULL_BACK);
    if (phases == PULL_BACK) {
        // The last launch may have added part of a troubled sample, so the block starts again.
        adds_u = by_logits;
        for (i64 s = begin; s < end; s++) adds_u = adds_u || troubled[s];
        if (!adds_u && !(by_offset && adds_slopes)) return;
    }

    for (i64 s = begin; s < end; s++) {
        const i64 sample = first + s, moments = s * tiles * width;
        const i64 offset_row = (offset_sample ? sample : row) * sources * genes + start;
        const i64 dispersion_row = (dispersion_sample ? sample : row) * genes + start;
        for (int g = THREAD; g < (adds_u ? length : 0); g += GROUP) {
            if (by_offset && (offset_sample || s == begin))
                for (int j = 0; j < sources; j++) by_offset[offset_row + j * genes + g] = 0;
            if (by_dispersion && (dispersion_sample || s == begin))
                by_dispersion[dispersion_row + g] = 0;
        }
        if (phases == PULL_BACK && troubled[s]) continue;

        SYNC();
        if (rank || products || offset_sample || s == begin || phases == PULL_BACK) {
            for (int g = THREAD; g < length; g += GROUP)
                for (int j = 0; j < sources; j++) {
                    const real given = offset[sample * offset_sample + j * offset_source + start + g];
                    const real factor = !takes_profiles ? 1 : given < 0 ? (real)NOT_A_NUMBER : given;
                    e[j * span + g] = factor * exp((takes_profiles ? 0 : given) + LATENT_LOGIT(j, g));
                }
        }
        const bool sums_kept = kept_totals && (phases & TOTALS);
        for (int g = THREAD; g < (sums_kept ? length : 0); g += GROUP)
            u[g] = is_kept(mask, sample * genes + start + g);
        SYNC();
        if (phases & TOTALS)
            sum_moments(scratch, e, u, false, basis + start, basis_source, genes, length, span,
                        sources, columns, totals + moments + tile * width);
        if (sums_kept)
            sum_moments(scratch, e, u, true, basis, 0, genes, length, span, sources, 1,
                        kept_totals + (s * tiles + tile) * sources);
        if (phases == TOTALS) continue;

        double logp = 0, by_exposure = 0, share = 0;
        for (int j = THREAD; j < sources; j += GROUP) {
            const double total = over_tiles(totals + moments + j * columns, tiles, width);
            const double weight = weights[sample * sources + j];
            gain[j] = (real)(normalize ? weight / total : weight);
            if (kept_totals)
                share += weight / total * over_tiles(kept_totals + s * tiles * sources + j, tiles, sources);
            const bool in_range = normalize ? total > 1 / WIDEST_TOTAL : weight * total < LARGEST;
            if (!(in_range && weight >= 0 && weight < LARGEST && total < WIDEST_TOTAL))
                logp = NOT_A_NUMBER;
        }
        if (kept_totals) share = group_total(scratch, share);
        SYNC();
        if (phases & SLOPES || adds_u) {
            GLOBAL const double* known = terms + sample * TERMS;
            real depth = exposure ? exposure[sample] : (real)known[READS], lowered_by = 0;
            if (exposure && !(depth > (real)(1 / LARGEST) && depth < (real)LARGEST))
                logp = NOT_A_NUMBER;
            if (!isfinite(known[FACTORIALS])) logp = NOT_A_NUMBER;
            // logp subtracts log W this many times. A deviance divides the depth by W instead.
            double power = kept_totals ? (exposure ? 0 : known[READS]) + log_jacobian * known[KEPT] : 0;
            if (power != 0) {
                if (!(share > LEAST_SHARE)) logp = NOT_A_NUMBER;
                if (BY_DEVIANCE && !exposure) {
                    depth = (real)(known[READS] / share);
                    power -= known[READS];
                }
                lowered_by = (real)(power / share);
                if (THREAD == 0 && tile == 0) logp -= power * log(share);
            }
            for (int g = THREAD; g < length; g += GROUP) {
                real w = 0, along_w = 0, residual = 0, along_phi = 0;
                for (int j = 0; j < sources; j++) w += gain[j] * e[j * span + g];
                if (is_kept(mask, sample * genes + start + g)) {
                    const double c = read_count(counts, count_kind, sample * genes + start + g);
                    logp += noise(c, w, NOISE ? DISPERSION(g) : 1, depth, exposure != 0,
                                  log_jacobian, &along_w, &residual, &along_phi);
                    along_w -= lowered_by;
                } else if (NOISE && !(DISPERSION(g) > 0)) {
                    logp = NOT_A_NUMBER;
                }
                by_exposure += residual;
                u[g] = along_w;
                if (NOISE == OWN_GAMMAS) by_phi[g] = along_phi;
            }
        }
        if (phases & SLOPES) {
            logp = group_total(scratch, logp);
            if (exposure && dots) by_exposure = group_sum(scratch, by_exposure);
            if (THREAD == 0) {
                sums[(s * tiles + tile) * SUMS + LOGP] = logp;
                sums[(s * tiles + tile) * SUMS + BY_EXPOSURE] = by_exposure;
            }
            if (!dots || !isfinite(logp)) continue;
            sum_moments(scratch, e, u, true, basis + start, basis_source, genes, length, span,
                        sources, columns, dots + moments + tile * width);
        }
        if (!(adds_u || adds_slopes) || !(by_offset || by_dispersion || by_logits)) continue;

        for (int j = THREAD; j < sources; j += GROUP) {
            const i64 at = moments + j * columns;
            slope[j] = !adds_slopes ? 0 : (real)(over_tiles(dots + at, tiles, width) /
                                                 over_tiles(totals + at, tiles, width));
        }
        SYNC();
        const real scale = cotangent[sample];
        for (int g = THREAD; g < length; g += GROUP) {
            const real along_w = adds_u ? u[g] : 0;
            for (int j = 0; j < (by_offset || by_logits ? sources : 0); j++) {
                const real value = scale * (gain[j] * e[j * span + g] * (along_w - slope[j]));
                if (by_offset)
                    by_offset[offset_row + j * genes + g] += !takes_profiles ? value :
                        scale * (gain[j] * exp(LATENT_LOGIT(j, g)) * (along_w - slope[j]));
                if (by_logits) by_logits[(s * sources + j) * genes + start + g] = value;
            }
            if (NOISE == OWN_GAMMAS && by_dispersion && adds_u)
                by_dispersion[dispersion_row + g] += scale * by_phi[g];
        }
    }
}

// Add up the tiles, with a thread for each column of each source of each sample.
KERNEL finish(GLOBAL const real* weights, GLOBAL const real* exposure, GLOBAL const double* terms,
              GLOBAL const real* cotangent, GLOBAL const double* totals, GLOBAL const double* dots,
              GLOBAL const double* sums, GLOBAL i64* troubled, GLOBAL real* out,
              GLOBAL real* by_weights, GLOBAL real* by_latents, GLOBAL real* by_exposure,
              i64 first, i64 samples, i64 sources, i64 columns, i64 tiles, i64 log_jacobian,
              i64 is_masked, i64 normalize) {
    const int width = sources * columns;
    FOR_EACH(i, samples * width) {
        const i64 s = i / width, sample = first + s;
        const int at = i - s * width, j = at / (int)columns, k = at % (int)columns - 1;
        GLOBAL const double* known = terms + sample * TERMS;
        // A multinomial's deviance lowers u by the reads. That is the true u only with a mask.
        const bool is_lowered = BY_DEVIANCE && !exposure && !is_masked;
        double logp = over_tiles(sums + s * tiles * SUMS + LOGP, tiles, SUMS);
        if (at == 0) troubled[s] = !isfinite(logp);
        if (!isfinite(logp)) continue;
        if (at == 0) {
            if (BY_DEVIANCE) logp += known[SATURATED];
            else logp += known[FACTORIALS] + (NOISE == KNOWN_GAMMAS ? known[GAMMAS] : 0);
            // A multinomial's deviance takes the mixture to sum to one.
            double surplus = -1;
            for (int n = 0; n < sources; n++) surplus += weights[sample * sources + n];
            if (is_lowered) logp += known[READS] * surplus;
            out[sample] = (real)(log_jacobian ? logp + log(fmax(known[KEPT], 1.0)) / 2 : logp);
        }
        if (!dots) continue;
        const i64 moments = s * tiles * width + j * columns, source = sample * sources + j;
        const double scale = cotangent[sample];
        const double total = normalize ? over_tiles(totals + moments, tiles, width) : 1;
        const double slope = over_tiles(dots + moments, tiles, width) / total;
        if (at == 0 && by_exposure) {
            const double residual = over_tiles(sums + s * tiles * SUMS + BY_EXPOSURE, tiles, SUMS);
            by_exposure[sample] = (real)(scale * residual / exposure[sample]);
        }
        if (k < 0 && by_weights)
            by_weights[source] = (real)(scale * (is_lowered ? slope + known[READS] : slope));
        if (k >= 0) {
            double along = over_tiles(dots + moments + k + 1, tiles, width);
            if (normalize) along -= slope * over_tiles(totals + moments + k + 1, tiles, width);
            by_latents[source * (columns - 1) + k] = (real)(scale * weights[source] / total * along);
        }
    }
}

// What `in_log_space` keeps of a sample: three numbers for each source, and then these rows.
enum { PEAK, LOG_TOTAL, LOG_WEIGHT, PROFILE };
enum { LOG_DIVISORS, NUMERATORS, ROW, ROWS };

// The true slope at a weight or profile of zero can overflow.
FUNCTION double finite_exp(double x) { return exp(x > 680 ? 680 : x); }

FUNCTION double not_steeper(double x) { return x > STEEPEST ? STEEPEST : x < -STEEPEST ? -STEEPEST : x; }

// This kernel is seldom busy, and needs more registers than two resident groups would leave it.
#undef RESIDENT_GROUPS
#define RESIDENT_GROUPS 1

// The troubled samples, or all if `troubled` is null, in float64 and with a group for each block.
// It keeps u as a numerator and the logarithm of a divisor, so that neither overflows. The divisor
// is w where there are reads, or where w is above one.
KERNEL in_log_space(GLOBAL const real* weights, GLOBAL const real* offset,
                    GLOBAL const real* latents, GLOBAL const real* basis,
                    GLOBAL const real* products, GLOBAL const real* dispersion,
                    GLOBAL const real* exposure, GLOBAL const void* counts, GLOBAL const void* mask,
                    GLOBAL const double* terms, GLOBAL const real* cotangent,
                    GLOBAL double* by_offset, GLOBAL double* by_dispersion, GLOBAL real* by_logits,
                    i64 first, i64 samples, i64 block, i64 sources, i64 genes, i64 rank,
                    i64 offset_sample, i64 offset_source, i64 basis_source, i64 dispersion_sample,
                    i64 dispersion_gene, i64 count_kind, i64 log_jacobian, i64 takes_profiles,
                    i64 normalize, i64 columns, GLOBAL const i64* troubled, GLOBAL double* work,
                    GLOBAL real* out, GLOBAL real* by_weights, GLOBAL real* by_latents,
                    GLOBAL real* by_exposure) {
    SHARED double scratch[SCRATCH];
    GLOBAL double* profiles = work + GROUP_INDEX * (PROFILE * sources + ROWS * genes);
    GLOBAL double* rows = profiles + PROFILE * sources;
// Declares `given`, the offset or profile; `latent`, its entry of latents @ basis; and the logit z.
#define LOGIT(j, g)                                                                  \
    const double given = offset[sample * offset_sample + (j) * offset_source + (g)]; \
    double latent = products ? products[(s * sources + (j)) * genes + (g)] : 0;      \
    for (int k = 0; k < (int)rank; k++)                                              \
        latent += (double)latents[(sample * sources + (j)) * rank + k] *             \
                  basis[(j) * basis_source + k * genes + (g)];                       \
    const double z = (takes_profiles ? log(given) : given) + latent;
#define LOG_SHARE(z, j) ((z - profiles[(j) * PROFILE + PEAK]) - profiles[(j) * PROFILE + LOG_TOTAL])
#define U_TIMES_EXP(x, g) \
    (rows[NUMERATORS * genes + (g)] * finite_exp((x) - rows[LOG_DIVISORS * genes + (g)]))
#define EACH_GENE(g) for (i64 g = THREAD; g < genes; g += GROUP)

    for (i64 s = GROUP_INDEX * block; s < smaller((GROUP_INDEX + 1) * block, samples); s++) {
        if (troubled && !troubled[s]) continue;
        const i64 sample = first + s;
        GLOBAL const double* known = terms + sample * TERMS;
        const double depth = exposure ? exposure[sample] : 1;
        bool possible = !(depth < 0) && known[FACTORIALS] != -INF;
        SYNC();
        for (int j = 0; j < sources; j++) {
            double peak = -INF, total = 0;
            EACH_GENE(g) {
                LOGIT(j, g)
                peak = fmax(peak, z);
                possible = possible && !(takes_profiles && given < 0);
            }
            peak = group_max(scratch, peak);
            EACH_GENE(g) { LOGIT(j, g) total += exp(z - peak); }
            total = group_sum(scratch, total);
            possible = possible && !(weights[sample * sources + j] < 0);
            if (THREAD == 0) {
                profiles[j * PROFILE + PEAK] = normalize ? peak : 0;
                profiles[j * PROFILE + LOG_TOTAL] = normalize ? log(total) : 0;
                profiles[j * PROFILE + LOG_WEIGHT] = log((double)weights[sample * sources + j]);
            }
        }
        SYNC();

        double kept_peak = -INF;
        EACH_GENE(g) {
            double top = -INF, total = 0;
            for (int j = 0; j < sources; j++) {
                LOGIT(j, g)
                const double term = profiles[j * PROFILE + LOG_WEIGHT] + LOG_SHARE(z, j);
                if (term == -INF) continue;
                const double ratio = exp(-fabs(term - top));
                total = term > top ? total * ratio + 1 : total + ratio;
                top = fmax(top, term);
            }
            const double log_w = rows[LOG_DIVISORS * genes + g] = top + log(total);
            if (is_kept(mask, sample * genes + g)) kept_peak = fmax(kept_peak, log_w);
        }
        // logp subtracts log W this many times.
        const double power = mask ? (exposure ? 0 : known[READS]) + log_jacobian * known[KEPT] : 0;
        kept_peak = group_max(scratch, kept_peak);
        double kept_total = 0;
        EACH_GENE(g) if (power != 0 && kept_peak != -INF && is_kept(mask, sample * genes + g))
            kept_total += exp(rows[LOG_DIVISORS * genes + g] - kept_peak);
        kept_total = group_total(scratch, kept_total);
        const double log_share = kept_total == 0 ? 0 : kept_peak + log(kept_total);

        double logp = 0, along_depth = 0;
        EACH_GENE(g) {
            const double log_w = rows[LOG_DIVISORS * genes + g];
            double phi = NOISE ? dispersion[sample * dispersion_sample + g * dispersion_gene] : 1;
            possible = possible && !(phi <= 0);
            if (!is_kept(mask, sample * genes + g)) {
                for (int row = 0; row < ROWS; row++) rows[row * genes + g] = 0;
                if (phi != phi) logp = phi;
                continue;
            }
            const double c = read_count(counts, count_kind, sample * genes + g);
            // With x = mean * phi, `damping` is 1 / (1 + x) and `up` is log(1 + x).
            double term = log_w != log_w ? log_w : 0, damping = 1, residual = c;
            if (NOISE) {
                phi = phi < 1e-30 ? 1e-30 : phi > 1e300 ? 1e300 : phi;
                const double r = 1 / phi, log_x = log_w + log(depth) + log(phi);
                const double near = exp(-fabs(log_x)), bend = log1p(near), inverse = 1 / (1 + near);
                const double up = fmax(log_x, 0.0) + bend;
                damping = (log_x > 0 ? near : 1) * inverse;
                residual = c * damping - r * (log_x > 0 ? 1 : near) * inverse;
                term -= r * up;
                if (c != 0) term += c * (fmin(log_x, 0.0) - bend);
                if (NOISE == OWN_GAMMAS) {
                    double along_r;
                    term += log_gamma_ratio(c, r, &along_r);
                    rows[ROW * genes + g] = r * (r * (up - along_r) + residual);
                }
            } else {
                const double mean = exposure ? exp(log_w + log(depth)) : 0;
                term += (c != 0 ? c * (log_w + log(depth)) : 0) - mean;
                residual -= mean;
            }
            logp += log_jacobian ? term + log_w : term;
            along_depth += depth == 0 ? -finite_exp(log_w) : residual / depth;
            if (c * damping + log_jacobian != 0 || log_w > 0) {
                const double lowered_by = power != 0 ? power * exp(log_w - log_share) : 0;
                rows[NUMERATORS * genes + g] = residual + log_jacobian - lowered_by;
            } else {
                rows[NUMERATORS * genes + g] = exposure ? -depth * damping : -power;
                rows[LOG_DIVISORS * genes + g] = log_share;
            }
        }
        logp = group_total(scratch, logp) + known[FACTORIALS] - power * log_share;
        if (NOISE == KNOWN_GAMMAS) logp += known[GAMMAS];
        if (log_jacobian) logp += log(fmax(known[KEPT], 1.0)) / 2;
        possible = group_max(scratch, !possible) == 0 && (real)logp != -INF;
        along_depth = group_sum(scratch, along_depth);
        const double scale = possible && cotangent ? cotangent[sample] : 0;
        if (THREAD == 0) {
            out[sample] = (real)(possible ? logp : -INF);
            if (by_exposure) by_exposure[sample] = (real)(scale == 0 ? 0 : scale * along_depth);
        }
        if (by_dispersion && scale != 0)
            EACH_GENE(g) by_dispersion[(dispersion_sample ? sample : GROUP_INDEX) * genes + g] +=
                scale * rows[ROW * genes + g];

        for (int j = 0; j < (cotangent ? sources : 0); j++) {
            double slope = 0;
            EACH_GENE(g) {
                LOGIT(j, g)
                slope += rows[ROW * genes + g] = U_TIMES_EXP(LOG_SHARE(z, j), g);
            }
            slope = not_steeper(group_total(scratch, slope));
            if (by_weights && THREAD == 0)
                by_weights[sample * sources + j] = (real)(scale == 0 ? 0 : scale * slope);
            if (!normalize) slope = 0;
            const double gain = scale == 0 ? 0 : scale * weights[sample * sources + j];
            const i64 offset_row = ((offset_sample ? sample : GROUP_INDEX) * sources + j) * genes;
            EACH_GENE(g) {
                LOGIT(j, g)
                const double direct = rows[ROW * genes + g] - slope * finite_exp(LOG_SHARE(z, j));
                const double value = rows[ROW * genes + g] = gain == 0 ? 0 : gain * direct;
                if (by_offset && takes_profiles && gain != 0) {
                    const double log_ratio = LOG_SHARE(latent, j);  // of p to the given profile
                    const double own = U_TIMES_EXP(log_ratio, g) - slope * finite_exp(log_ratio);
                    by_offset[offset_row + g] += gain * not_steeper(own);
                } else if (by_offset) {
                    by_offset[offset_row + g] += value;
                }
                if (by_logits) by_logits[(s * sources + j) * genes + g] = (real)value;
            }
            for (int k = 0; k < columns - 1; k++) {
                double along = 0;
                EACH_GENE(g) along += rows[ROW * genes + g] * basis[j * basis_source + k * genes + g];
                along = group_sum(scratch, along);
                if (THREAD == 0) by_latents[(sample * sources + j) * (columns - 1) + k] = (real)along;
            }
        }
    }
}
