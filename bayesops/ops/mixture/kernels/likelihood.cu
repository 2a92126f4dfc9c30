// The second sum: the mixture w, logp and u, and the slopes.
#include "common.h"
#include "noise.h"

#undef RESIDENT_GROUPS
#define RESIDENT_GROUPS 2

// A thread's genes, unrolled so that all their loads are under way at once.
#define EVERY_SLOT(slot) _Pragma("unroll") for (int slot = 0; slot < MOST_SPAN / GROUP; slot++)
#define EACH_SLOT(slot) EVERY_SLOT(slot) if (slot * GROUP + THREAD < length)

// Read e for one source, at this thread's genes.
FUNCTION void read_source(real* e, GLOBAL const real* powers, i64 in_powers,
                          GLOBAL const real* profiles, i64 in_profiles, int length) {
    EVERY_SLOT(slot) e[slot] = 0;
    EACH_SLOT(slot) e[slot] = powers[in_powers + slot * GROUP];
    if (profiles) {
        EACH_SLOT(slot) e[slot] *= profiles[in_profiles + slot * GROUP];
    }
}

// A group takes one tile of one sample. `logp_parts` and `exposure_parts` are (samples, tiles), and
// `dot_parts` is (samples, sources, tiles): the sums of e u. `by_dispersion` has a cell for each
// count, and is scratch unless the dispersion has one too.
KERNEL score_counts(GLOBAL const real* powers, GLOBAL const real* profiles, GLOBAL const real* gains,
                    GLOBAL const real* kept_shares, GLOBAL const real* dispersion,
                    GLOBAL const real* exposure, GLOBAL const void* counts, GLOBAL const void* mask,
                    GLOBAL const double* terms, GLOBAL const real* cotangent, GLOBAL real* by_mixture,
                    GLOBAL real* by_dispersion, GLOBAL double* logp_parts,
                    GLOBAL double* exposure_parts, GLOBAL double* dot_parts, i64 first, i64 sources,
                    i64 genes, i64 powers_sample, i64 offset_sample, i64 offset_source,
                    i64 dispersion_sample, i64 dispersion_gene, i64 count_kind, i64 log_jacobian,
                    i64 row_span, i64 row_tiles) {
    SHARED double scratch[SCRATCH];
    SHARED real cells[MOST_SPAN];  // w, and then u. A thread touches only its own.
    const int tile = (int)GROUP_INDEX % (int)row_tiles;
    const i64 s = (int)GROUP_INDEX / (int)row_tiles, sample = first + s, start = tile * row_span;
    const int length = (int)smaller(row_span, genes - start);
    const i64 in_powers = s * powers_sample + start + THREAD;
    const i64 in_profiles = sample * offset_sample + start + THREAD;

    real e[MOST_SPAN / GROUP], w[MOST_SPAN / GROUP] = {0}, share = 0, logp = 0, by_exposure = 0;
    for (int j = 0; j < (THREAD < length ? (int)sources : 0); j++) {
        const real gain = gains[s * sources + j];
        read_source(e, powers, in_powers + j * genes, profiles, in_profiles + j * offset_source, length);
        EVERY_SLOT(slot) w[slot] += gain * e[slot];
        if (kept_shares) share += kept_shares[s * sources + j];
        if (gain != gain) logp = NOT_A_NUMBER;
    }
    EVERY_SLOT(slot) cells[slot * GROUP + THREAD] = w[slot];

    GLOBAL const double* known = terms + sample * TERMS;
    real depth = exposure ? exposure[sample] : (real)known[READS], lowered_by = 0;
    if (exposure && !(depth > 1 / LARGEST && depth < LARGEST)) logp = NOT_A_NUMBER;
    if (kept_shares && THREAD < length) {
        // logp subtracts log W this many times. A deviance divides the depth by W instead.
        const real reads = exposure ? 0 : depth, kept = log_jacobian ? (real)known[KEPT] : 0;
        const real power = BY_DEVIANCE ? kept : reads + kept;
        if (reads + kept != 0) {
            if (!(share > LEAST_SHARE)) logp = NOT_A_NUMBER;
            if (BY_DEVIANCE && !exposure) depth /= share;
            lowered_by = power / share;
            if (THREAD == 0 && tile == 0) logp -= power * log(share);
        }
    }
    const real scale = by_dispersion ? cotangent[sample] : 0;
#pragma unroll 1
    for (int g = THREAD; g < length; g += GROUP) {
        const i64 gene = start + g, cell = sample * genes + gene;
        const real phi = NOISE ? dispersion[sample * dispersion_sample + gene * dispersion_gene] : 1;
        real u = 0, residual = 0, by_phi = 0;
        if (is_kept(mask, cell)) {
            logp += noise(READ_COUNT(real, counts, count_kind, cell), cells[g], phi, depth,
                          exposure != 0, log_jacobian, &u, &residual, &by_phi);
            u -= lowered_by;
        } else if (!(phi > 0)) {
            logp = NOT_A_NUMBER;
        }
        by_exposure += residual;
        cells[g] = u;
        if (by_mixture) by_mixture[s * genes + gene] = u;
        if (NOISE == OWN_GAMMAS && by_dispersion)
            by_dispersion[(dispersion_sample ? sample : s) * genes + gene] = scale * by_phi;
    }
    const double tile_logp = group_sum(scratch, logp), tile_residual = group_sum(scratch, by_exposure);
    if (THREAD == 0) {
        logp_parts[GROUP_INDEX] = tile_logp;
        if (exposure_parts) exposure_parts[GROUP_INDEX] = tile_residual;
    }
    SYNC();

    for (int j = 0; j < (dot_parts ? (int)sources : 0); j++) {
        real run = 0;
        read_source(e, powers, in_powers + j * genes, profiles, in_profiles + j * offset_source, length);
        EVERY_SLOT(slot) run += e[slot] * cells[slot * GROUP + THREAD];
        const double dot = group_sum(scratch, run);
        if (THREAD == 0) dot_parts[(s * sources + j) * row_tiles + tile] = dot;
        SYNC();
    }
}

// A team has one source of one sample. `slopes` are what the logits' cotangent subtracts from u.
KERNEL find_slopes(GLOBAL const real* weights, GLOBAL const real* exposure, GLOBAL const void* mask,
                   GLOBAL const double* terms, GLOBAL const real* cotangent,
                   GLOBAL const real* divisors, GLOBAL const double* logp_parts,
                   GLOBAL const double* exposure_parts, GLOBAL const double* dot_parts,
                   GLOBAL i64* troubled, GLOBAL real* slopes, GLOBAL real* out,
                   GLOBAL real* by_weights, GLOBAL real* by_exposure, i64 first, i64 samples,
                   i64 sources, i64 log_jacobian, i64 normalize, i64 row_tiles) {
    SHARED double scratch[GROUP];
    const i64 at = TEAM_INDEX, s = (int)at / (int)sources, sample = first + s;
    double logp = over_tiles(scratch, logp_parts, s, samples, row_tiles);
    const real residual = (real)over_tiles(scratch, exposure_parts, s, samples, row_tiles);
    const real dot = (real)over_tiles(scratch, dot_parts, at, samples * sources, row_tiles);
    if (LANE != 0 || s >= samples) return;

    GLOBAL const double* known = terms + sample * TERMS;
    // A multinomial's deviance lowers u by the reads. That is the true u only with a mask.
    const real lowered_by = BY_DEVIANCE && !exposure && !mask ? (real)known[READS] : 0;
    const real slope = dot / divisors[at];
    if (slopes) slopes[at] = normalize ? slope : 0;
    if (by_weights) by_weights[first * sources + at] = cotangent[sample] * (slope + lowered_by);
    if (at != s * sources) return;

    troubled[s] = !isfinite((real)logp) || !isfinite((real)known[FACTORIALS]);
    if (by_exposure) by_exposure[sample] = cotangent[sample] * (residual / exposure[sample]);
    if (!BY_DEVIANCE) logp += known[FACTORIALS] + (NOISE == KNOWN_GAMMAS ? known[GAMMAS] : 0);
    else if (NOISE != OWN_GAMMAS) logp += known[SATURATED];
    if (lowered_by != 0) {
        // The deviance takes the mixture to sum to one.
        double surplus = -1;
        for (int j = 0; j < sources; j++) surplus += weights[sample * sources + j];
        logp += lowered_by * (real)surplus;
    }
    if (log_jacobian) logp += log(fmax((real)known[KEPT], (real)1)) / 2;
    out[sample] = (real)logp;
}
