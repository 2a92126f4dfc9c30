// The likelihood and its partials by logarithms, for the samples that leave the range of `real`.
// It is in float64 whatever `real` is: logarithms of that size have too few digits in float32.
#include "common.h"
#include "gammas.h"

#define STEEPEST (SINGLE ? 2e37 : 1e300)  // a zero weight's true slope can overflow

// What `in_log_space` keeps of a sample: three numbers for each source, and then these rows.
enum { PEAK, LOG_TOTAL, LOG_WEIGHT, LEVELS };
enum { LOG_DIVISORS, NUMERATORS, ROW, ROWS };

// The true slope at a weight or profile of zero can overflow.
FUNCTION double finite_exp(double x) { return exp(x > 680 ? 680 : x); }

FUNCTION double not_steeper(double x) { return x > STEEPEST ? STEEPEST : x < -STEEPEST ? -STEEPEST : x; }

// The troubled samples, or all if `troubled` is null, in float64 and with a group for each block.
// It keeps u as a numerator and the logarithm of a divisor, so that neither overflows. The divisor
// is w where there are reads, or where w is above one.
KERNEL in_log_space(GLOBAL const real* weights, GLOBAL const real* offset,
                    GLOBAL const real* profiles, GLOBAL const real* latents,
                    GLOBAL const real* basis, GLOBAL const real* dispersion,
                    GLOBAL const real* exposure, GLOBAL const void* counts, GLOBAL const void* mask,
                    GLOBAL const double* terms, GLOBAL const real* cotangent,
                    GLOBAL const i64* troubled, GLOBAL double* work, GLOBAL real* out,
                    GLOBAL real* by_weights, GLOBAL double* by_offset, GLOBAL real* by_latents,
                    GLOBAL real* by_logits, GLOBAL real* by_dispersion, GLOBAL real* by_exposure,
                    i64 first, i64 samples, i64 sources, i64 genes, i64 rank, i64 tiled_rank,
                    i64 offset_sample, i64 offset_source, i64 basis_source, i64 dispersion_sample,
                    i64 dispersion_gene, i64 count_kind, i64 log_jacobian, i64 normalize) {
    SHARED double scratch[SCRATCH];
    SHARED int chosen[BLOCK + 1];  // the block's troubled samples, and then -1
    GLOBAL double* levels = work + GROUP_INDEX * (LEVELS * sources + ROWS * genes);
    GLOBAL double* rows = levels + LEVELS * sources;
// Declares `given`, the offset or profile; `latent`, its entry of latents @ basis; and the logit z.
#define LOGIT(j, g)                                                                               \
    const double given =                                                                          \
        (profiles ? profiles : offset)[sample * offset_sample + (j) * offset_source + (g)];       \
    double latent = 0;                                                                            \
    for (int k = 0; k < (int)rank; k++)                                                           \
        latent += (double)latents[(sample * sources + (j)) * rank + k] *                          \
                  basis[(j) * basis_source + k * genes + (g)];                                    \
    const double z = (profiles ? log(given) : given) + latent;
#define LOG_SHARE(z, j) ((z - levels[(j) * LEVELS + PEAK]) - levels[(j) * LEVELS + LOG_TOTAL])
#define U_TIMES_EXP(x, g) \
    (rows[NUMERATORS * genes + (g)] * finite_exp((x) - rows[LOG_DIVISORS * genes + (g)]))
#define EACH_GENE(g) for (i64 g = THREAD; g < genes; g += GROUP)

    if (THREAD < BLOCK) {
        const i64 s = GROUP_INDEX * BLOCK + THREAD;
        chosen[THREAD] = s < samples && (!troubled || troubled[s]);
    }
    SYNC();
    if (THREAD == 0) {
        int count = 0;
        for (int row = 0; row < BLOCK; row++)
            if (chosen[row]) chosen[count++] = row;
        chosen[count] = -1;
    }
    SYNC();

    for (int turn = 0; chosen[turn] >= 0; turn++) {
        const i64 s = GROUP_INDEX * BLOCK + chosen[turn], sample = first + s;
        GLOBAL const double* known = terms + sample * TERMS;
        const double depth = exposure ? exposure[sample] : 1;
        bool possible = !(depth < 0) && known[FACTORIALS] != -INF;
        for (int j = 0; j < sources; j++) {
            double peak = -INF, total = 0;
            EACH_GENE(g) {
                LOGIT(j, g)
                peak = fmax(peak, z);
                possible = possible && !(profiles && given < 0);
            }
            peak = group_max(scratch, peak);
            EACH_GENE(g) { LOGIT(j, g) total += exp(z - peak); }
            total = group_sum(scratch, total);
            possible = possible && !(weights[sample * sources + j] < 0);
            if (THREAD == 0) {
                levels[j * LEVELS + PEAK] = normalize ? peak : 0;
                levels[j * LEVELS + LOG_TOTAL] = normalize ? log(total) : 0;
                levels[j * LEVELS + LOG_WEIGHT] = log((double)weights[sample * sources + j]);
            }
            SYNC();
        }

        double kept_peak = -INF;
        EACH_GENE(g) {
            double top = -INF, total = 0;
            for (int j = 0; j < sources; j++) {
                LOGIT(j, g)
                const double term = levels[j * LEVELS + LOG_WEIGHT] + LOG_SHARE(z, j);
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
            const double c = READ_COUNT(double, counts, count_kind, sample * genes + g);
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
        if (by_dispersion)
            EACH_GENE(g) by_dispersion[(dispersion_sample ? sample : s) * genes + g] =
                (real)(scale == 0 ? 0 : scale * rows[ROW * genes + g]);
        SYNC();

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
                if (by_offset && profiles && gain != 0) {
                    const double log_ratio = LOG_SHARE(latent, j);  // of p to the given profile
                    const double own = U_TIMES_EXP(log_ratio, g) - slope * finite_exp(log_ratio);
                    by_offset[offset_row + g] += gain * not_steeper(own);
                } else if (by_offset) {
                    by_offset[offset_row + g] += value;
                }
                if (by_logits) by_logits[(s * sources + j) * genes + g] = (real)value;
            }
            SYNC();
            for (int k = 0; k < (by_latents ? tiled_rank : 0); k++) {
                double along = 0;
                EACH_GENE(g) along += rows[ROW * genes + g] * basis[j * basis_source + k * genes + g];
                along = group_sum(scratch, along);
                if (THREAD == 0) by_latents[(sample * sources + j) * rank + k] = (real)along;
                SYNC();
            }
            SYNC();
        }
        SYNC();
    }
}
