// The third sum: the logits' cotangent, its product with the basis, and its sums over samples.
#include "common.h"

#undef RESIDENT_GROUPS
#define RESIDENT_GROUPS 2

// The cotangents of a block and a strip of genes go to shared memory. There each quarter of the
// group multiplies a quarter of the strip by the basis, with DOWN x ACROSS sums in each thread.
#define STRIP 64
#define PITCH (STRIP + 1)  // padded, so that a column spreads over the memory banks
#define QUARTERS (GROUP / STRIP)
#define DOWN 4
#define ACROSS 2
#define ROW_LANES (BLOCK / DOWN)
#define RANK_LANES (MOST_RANK / ACROSS)
#define EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)
#define EACH_ROW(i) EACH(i, BLOCK / QUARTERS)

// A thread's cells of the strip: one gene of a quarter of the samples.
FUNCTION void load_column(real* values, GLOBAL const real* cell, i64 step, int rows) {
    EACH_ROW(i) {
        values[i] = i < rows ? *cell : 0;
        cell += step;
    }
}

// `latent_parts` is (samples, sources, rank, tiles). `by_offset` has a row for each block, or for
// each sample if it has its own. `by_logits` is `powers` itself. A troubled sample gives zeros.
KERNEL pull_back(GLOBAL const real* powers, GLOBAL const real* profiles, GLOBAL const real* basis,
                 GLOBAL const real* by_mixture, GLOBAL const real* gains, GLOBAL const real* slopes,
                 GLOBAL const real* cotangent, GLOBAL const i64* troubled, GLOBAL real* by_logits,
                 GLOBAL double* by_offset, GLOBAL double* latent_parts, i64 first, i64 samples,
                 i64 sources, i64 genes, i64 tiled_rank, i64 powers_sample, i64 offset_sample,
                 i64 offset_source, i64 basis_source, i64 span, i64 tiles) {
    SHARED real cells[BLOCK * PITCH];
    SHARED real loadings[MOST_RANK * PITCH];
    SHARED real column_runs[GROUP];
    SHARED real row_gains[BLOCK];
    SHARED real row_slopes[BLOCK];
    SHARED real row_scales[BLOCK];
    const Task task = task_of_group(samples, sources, genes, span, tiles);
    const int rank = latent_parts ? (int)tiled_rank : 0;
    const int column = THREAD % STRIP, quarter = THREAD / STRIP, top = quarter * (BLOCK / QUARTERS);
    if (THREAD < BLOCK) {
        const i64 s = task.begin + THREAD, at = s * sources + task.source;
        const bool is_live = THREAD < task.rows && !troubled[s];
        row_gains[THREAD] = is_live ? gains[at] : 0;
        row_slopes[THREAD] = is_live ? slopes[at] : 0;
        row_scales[THREAD] = is_live ? cotangent[first + s] : 0;
    }
    real runs[DOWN][ACROSS];
    EACH(a, DOWN) EACH(b, ACROSS) runs[a][b] = 0;
    SYNC();

    for (int done = 0; done < task.length; done += STRIP) {
        const bool is_inside = done + column < task.length;
        const int rows = is_inside ? task.rows - top : 0;
        const i64 s = task.begin + top, gene = task.start + done + column;
        const i64 in_powers = s * powers_sample + task.source * genes + gene;
        const i64 in_offset = (first + s) * offset_sample + task.source * offset_source + gene;
        load_strip(loadings + column, PITCH, basis + task.source * basis_source + gene, genes,
                   is_inside ? rank : 0, STRIP);
        real values[BLOCK / QUARTERS], u[BLOCK / QUARTERS], run = 0;
        load_column(values, powers + in_powers, powers_sample, rows);
        load_column(u, by_mixture + s * genes + gene, genes, rows);
        EACH_ROW(i) {
            const real gain = row_gains[top + i];
            const real value = row_scales[top + i] * (gain * values[i] * (u[i] - row_slopes[top + i]));
            run += values[i] = gain != 0 ? value : 0;
        }
        column_runs[THREAD] = run;
        if (by_offset && offset_sample) {
            EACH_ROW(i) if (i < rows) by_offset[in_offset + i * offset_sample] = values[i];
        }
        if (profiles) {
            real factors[BLOCK / QUARTERS];
            load_column(factors, profiles + in_offset, offset_sample, rows);
            EACH_ROW(i) if (values[i] != 0) values[i] *= factors[i];
        }
        if (by_logits) {
            EACH_ROW(i) if (i < rows) by_logits[in_powers + i * powers_sample] = values[i];
        }
        EACH_ROW(i) cells[(top + i) * PITCH + column] = values[i];
        SYNC();

        if (by_offset && !offset_sample && quarter == 0 && is_inside) {
            double total = 0;
            EACH(n, QUARTERS) total += column_runs[n * STRIP + column];
            by_offset[(task.block * sources + task.source) * genes + gene] = total;
        }
        if (column / ROW_LANES < rank) {
            IN_SHARED const real* left = cells + column % ROW_LANES * PITCH;
            IN_SHARED const real* right = loadings + column / ROW_LANES * PITCH;
#pragma unroll 4
            for (int n = 0; n < STRIP / QUARTERS; n++) {
                const int g = quarter * (STRIP / QUARTERS) + n;
                EACH(a, DOWN) EACH(b, ACROSS)
                    runs[a][b] += left[a * ROW_LANES * PITCH + g] * right[b * RANK_LANES * PITCH + g];
            }
        }
        SYNC();
    }

    EACH(a, DOWN) EACH(b, ACROSS) {
        const int row = a * ROW_LANES + column % ROW_LANES, k = b * RANK_LANES + column / ROW_LANES;
        cells[(quarter * MOST_RANK + k) * BLOCK + row] = runs[a][b];
    }
    SYNC();
    for (int at = THREAD; at < rank * BLOCK; at += GROUP) {
        double total = 0;
        EACH(n, QUARTERS) total += cells[n * MOST_RANK * BLOCK + at];
        const i64 source = (task.begin + at % BLOCK) * sources + task.source;
        if (at % BLOCK < task.rows) latent_parts[(source * rank + at / BLOCK) * tiles + task.tile] = total;
    }
}

// A team has one latent.
KERNEL sum_latents(GLOBAL const double* latent_parts, GLOBAL real* by_latents, i64 first,
                   i64 samples, i64 sources, i64 tiled_rank, i64 tiles) {
    SHARED double scratch[GROUP];
    const i64 width = sources * tiled_rank;
    const double total = over_tiles(scratch, latent_parts, TEAM_INDEX, samples * width, tiles);
    if (LANE == 0 && TEAM_INDEX < samples * width) by_latents[first * width + TEAM_INDEX] = (real)total;
}
