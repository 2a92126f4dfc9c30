// The first sum: e = exp(offset + latents @ basis), its totals Z, and the gains.
#include "common.h"

// On sm_120, two groups in float64 would spill registers.
#undef RESIDENT_GROUPS
#define RESIDENT_GROUPS (__CUDA_ARCH__ >= 1200 && !SINGLE ? 1 : 2)

// A thread has EDGE samples of EDGE genes in registers, so a value from shared memory is used EDGE
// times. A team has the same samples, and its genes make up a strip.
#define EDGE 4
#define STRIP (EDGE * LANES)
#define EACH(i) _Pragma("unroll") for (int i = 0; i < EDGE; i++)

// Write the sums of the threads' `runs` along each sample of the block, if `parts` is not null.
FUNCTION void sum_runs(IN_SHARED real* table, const real* runs, GLOBAL double* parts, i64 at,
                       i64 step, int rows) {
    EACH(i) table[(TEAM * EDGE + i) * (LANES + 1) + LANE] = runs[i];
    SYNC();
    if (parts && THREAD < rows) {
        double total = 0;
        for (int lane = 0; lane < LANES; lane++) total += table[THREAD * (LANES + 1) + lane];
        parts[at + THREAD * step] = total;
    }
    SYNC();
}

// `total_parts` and `kept_parts` are (samples, sources, tiles): the sums of e, and those over the
// kept cells. With `has_products`, `powers` arrives holding latents @ basis, and `tiled_rank` is 0.
KERNEL exponentiate(GLOBAL const real* offset, GLOBAL const real* profiles,
                    GLOBAL const real* latents, GLOBAL const real* basis, GLOBAL const void* mask,
                    GLOBAL real* powers, GLOBAL double* total_parts, GLOBAL double* kept_parts,
                    i64 first, i64 distinct_samples, i64 sources, i64 genes, i64 tiled_rank,
                    i64 has_products, i64 offset_sample, i64 offset_source, i64 basis_source,
                    i64 span, i64 tiles) {
    SHARED real scores[MOST_RANK * BLOCK];
    SHARED real loadings[MOST_RANK * STRIP];
    const Task task = task_of_group(distinct_samples, sources, genes, span, tiles);
    const int rank = tiled_rank, top = TEAM * EDGE, rows = task.rows - top;
    for (int at = THREAD; at < rank * BLOCK; at += GROUP) {
        const i64 source = (first + task.begin + at % BLOCK) * sources + task.source;
        scores[at] = at % BLOCK < task.rows ? latents[source * rank + at / BLOCK] : 0;
    }
    const i64 s = task.begin + top, row_step = sources * genes;
    real totals[EDGE], kept_totals[EDGE];
    EACH(i) totals[i] = kept_totals[i] = 0;
    SYNC();

    for (int done = 0; done < task.length; done += STRIP) {
        const int column = THREAD % STRIP, left = task.length - done;
        const i64 in_basis = task.source * basis_source + task.start + done + column;
        load_strip(loadings + column, STRIP, basis + in_basis, genes, column < left ? rank : 0, STRIP);
        SYNC();

        real logits[EDGE][EDGE];
        EACH(i) EACH(c) logits[i][c] = 0;
        for (int k = 0; k < (rows > 0 ? rank : 0); k++)
            EACH(i) EACH(c)
                logits[i][c] += scores[k * BLOCK + top + i] * loadings[k * STRIP + c * LANES + LANE];

        const i64 gene = task.start + done + LANE;
        const i64 in_offset = (first + s) * offset_sample + task.source * offset_source + gene;
        GLOBAL real* out = powers + s * row_step + task.source * genes + gene;
#define EACH_CELL(i, c) EACH(i) EACH(c) if (i < rows && c * LANES + LANE < left)
        if (has_products) {
            EACH_CELL(i, c) logits[i][c] = out[i * row_step + c * LANES];
        }
        if (offset && offset_sample) {
            EACH_CELL(i, c) logits[i][c] += offset[in_offset + i * offset_sample + c * LANES];
        } else if (offset) {
            EACH(c) {
                const real given = c * LANES + LANE < left ? offset[in_offset + c * LANES] : 0;
                EACH(i) logits[i][c] += given;
            }
        }
        EACH(i) EACH(c) logits[i][c] = exp(logits[i][c]);
        EACH(i) {
            GLOBAL real* row = out + i * row_step;
            EACH(c) if (i < rows && c * LANES + LANE < left) row[c * LANES] = logits[i][c];
        }
        if (profiles) {
            EACH_CELL(i, c) {
                const real profile = profiles[in_offset + i * offset_sample + c * LANES];
                logits[i][c] *= profile < 0 ? NOT_A_NUMBER : profile;
            }
        }
        EACH_CELL(i, c) totals[i] += logits[i][c];
        if (kept_parts) {
            EACH_CELL(i, c) if (is_kept(mask, (first + s + i) * genes + gene + c * LANES))
                kept_totals[i] += logits[i][c];
        }
        SYNC();
    }
    const i64 at = (task.begin * sources + task.source) * tiles + task.tile;
    sum_runs(loadings, totals, total_parts, at, sources * tiles, task.rows);
    sum_runs(loadings, kept_totals, kept_parts, at, sources * tiles, task.rows);
}

// A team has one source of one sample. A gain is NaN if its sample is out of range. `divisors` are
// Z, or 1 without `normalize`, and `kept_shares` are the sources' terms of W.
KERNEL find_gains(GLOBAL const real* weights, GLOBAL const double* total_parts,
                  GLOBAL const double* kept_parts, GLOBAL real* gains, GLOBAL real* divisors,
                  GLOBAL real* kept_shares, i64 first, i64 samples, i64 sources, i64 powers_sample,
                  i64 normalize, i64 tiles) {
    SHARED double scratch[GROUP];
    const i64 at = TEAM_INDEX, count = samples * sources;
    const i64 row = powers_sample ? at : (int)at % (int)sources;
    const real total = (real)over_tiles(scratch, total_parts, row, count, tiles);
    const real kept = (real)over_tiles(scratch, kept_parts, row, count, tiles);
    if (LANE == 0 && at < count) {
        const real weight = weights[first * sources + at], divisor = normalize ? total : 1;
        const bool in_range = (normalize ? total > 1 / WIDEST_TOTAL : weight * total < LARGEST) &&
                              weight >= 0 && weight < LARGEST && total < WIDEST_TOTAL;
        gains[at] = in_range ? weight / divisor : NOT_A_NUMBER;
        divisors[at] = divisor;
        if (kept_shares) kept_shares[at] = weight / total * kept;
    }
}
