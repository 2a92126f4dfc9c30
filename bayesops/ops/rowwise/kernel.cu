// A formula's sum over rows. The host defines BLOCK, the rows in a block of the tables; DOUBLES,
// SINGLES and INDICES, the tables' widths; CHECKS and TOTALS, how many of each there are; and ROW,
// the statements for one row. Those add to `totals`, and store each term of an indexed sum.

#define COLUMN(type, table, width, n) \
    ((GLOBAL const type*)table)[(row / BLOCK * (width) + (n)) * BLOCK + row % BLOCK]
#define DOUBLE(n) COLUMN(double, doubles, DOUBLES, n)
#define SINGLE(n) COLUMN(float, singles, SINGLES, n)
#define INDEX(n) COLUMN(int, indices, INDICES, n)
#define HOLDS(n) (!is_repeat || sums[1 + (n)] == 0)
#define TERM(n) sums[TOTALS + (n) * rows + row]

// `sums` has the totals, which the host adds up from each group's `partials`, and then the terms.
// The first launch assumes that every check holds. The repeat does its work only if one did not.
KERNEL add_rows(GLOBAL const double* parameters, GLOBAL const double* lookups,
                GLOBAL const void* doubles, GLOBAL const void* singles, GLOBAL const void* indices,
                GLOBAL double* sums, GLOBAL double* partials, i64 rows, i64 is_repeat) {
    SHARED double scratch[SCRATCH];
    double totals[TOTALS] = {0};
    bool is_needed = !is_repeat;
    for (int n = 0; n < CHECKS; n++) is_needed |= !HOLDS(n);
    FOR_EACH(row, is_needed ? rows : 0) {
        ROW
    }
#pragma unroll
    for (int n = 0; n < TOTALS; n++) {
        const double total = group_sum(scratch, totals[n]);
        if (THREAD == 0 && is_needed) partials[GROUP_INDEX * TOTALS + n] = total;
        SYNC();
    }
}

// out[i] is the sum of the terms from edges[i] to edges[i + 1], in `order` and times `factor` if
// those are given.
KERNEL add_runs(GLOBAL const double* terms, GLOBAL const i64* order, GLOBAL const i64* edges,
                GLOBAL const double* factor, GLOBAL double* out, i64 count) {
    FOR_EACH(i, count) {
        double total = 0;
        for (i64 k = edges[i]; k < edges[i + 1]; k++) total += terms[order ? order[k] : k];
        // A sum that the graph drops may have NaN for a gradient.
        out[i] = !factor ? total : *factor == 0 ? 0 : *factor * total;
    }
}
