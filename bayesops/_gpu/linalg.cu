// Sums and matrix products. Both accumulate in float64, in an order that only the shapes decide.
// Only the terms of a product that one tile holds are first added up in `real`.

KERNEL fill_zeros(GLOBAL real* out, i64 count) {
    FOR_EACH(i, count) out[i] = 0;
}

KERNEL copy(GLOBAL const real* source, GLOBAL const double* wide_source, GLOBAL real* out,
            i64 count) {
    FOR_EACH(i, count) out[i] = source ? source[i] : (real)wide_source[i];
}

// (outer, rows, columns) -> (outer, parts, columns), from and to whichever pointer is not null.
// A group takes `width` columns, a power of two, and deals its part's rows among its threads.
KERNEL sum_rows(GLOBAL const real* source, GLOBAL const double* wide_source, GLOBAL real* out,
                GLOBAL double* wide_out, i64 rows, i64 columns, i64 parts, i64 width,
                i64 accumulate) {
    SHARED double scratch[GROUP];
    const int span = (int)width;
    const i64 strips = (columns + span - 1) / span, task = GROUP_INDEX / strips;
    const i64 column = GROUP_INDEX % strips * span + THREAD % span;
    const i64 share = (rows + parts - 1) / parts, first = task % parts * share;
    const i64 start = task / parts * rows * columns + column, end = smaller(first + share, rows);

    double total = 0;
    if (column < columns)
        for (i64 row = first + THREAD / span; row < end; row += GROUP / span) {
            const i64 at = start + row * columns;
            total += source ? (double)source[at] : wide_source[at];
        }
    scratch[THREAD] = total;
    SYNC();
    if (THREAD < span && column < columns) {
        for (int i = THREAD + span; i < GROUP; i += span) total += scratch[i];
        const i64 at = task * columns + column;
        if (out) out[at] = (real)(accumulate ? out[at] + total : total);
        else wide_out[at] = accumulate ? wide_out[at] + total : total;
    }
}

// Each of SIDE x SIDE threads keeps 2 x 2 sums of a TILE x TILE block.
#define SIDE (TILE / 2)
#define PITCH (TILE + 1)  // padded, so that a column spreads over the memory banks

// Copy TILE x TILE values to panel[depth][line], reading along whichever axis is contiguous.
FUNCTION void load_panel(IN_SHARED real* panel, GLOBAL const real* matrix, i64 line_step,
                         i64 depth_step, i64 lines, i64 depth) {
    for (int i = THREAD; i < TILE * TILE; i += GROUP) {
        const int line = depth_step == 1 ? i / TILE : i % TILE;
        const int k = depth_step == 1 ? i % TILE : i / TILE;
        const bool inside = line < lines && k < depth;
        panel[k * PITCH + line] = inside ? matrix[line * line_step + k * depth_step] : 0;
    }
}

// With several parts, each takes a share of the depth, and `add_parts` finishes the product.
KERNEL multiply(GLOBAL const real* left, i64 left_row, i64 left_column, i64 left_batch,
                i64 left_start, GLOBAL const real* right, i64 right_row, i64 right_column,
                i64 right_batch, i64 right_start, GLOBAL real* out, i64 out_row, i64 out_batch,
                i64 out_start, i64 rows, i64 columns, i64 depth, i64 accumulate,
                GLOBAL double* partial, i64 parts) {
    SHARED real a[TILE * PITCH];
    SHARED real b[TILE * PITCH];
    const i64 across = (columns + TILE - 1) / TILE, down = (rows + TILE - 1) / TILE;
    const i64 column = GROUP_INDEX % across * TILE, row = GROUP_INDEX / across % down * TILE;
    const i64 task = GROUP_INDEX / (across * down), batch = task / parts;
    const i64 share = (depth + parts - 1) / parts, first = task % parts * share;
    const i64 end = smaller(first + share, depth);
    const int x = THREAD % SIDE, y = THREAD / SIDE;
    left += left_start + batch * left_batch + row * left_row;
    right += right_start + batch * right_batch + column * right_column;

    double sums[4] = {0, 0, 0, 0};
    for (i64 k = first; k < end; k += TILE) {
        load_panel(a, left + k * left_column, left_row, left_column, rows - row, end - k);
        load_panel(b, right + k * right_row, right_column, right_row, columns - column, end - k);
        SYNC();
        const int steps = (int)smaller(TILE, end - k);
        real runs[4] = {0, 0, 0, 0};
        for (int i = 0; i < steps; i++)
            for (int corner = 0; corner < 4; corner++)
                runs[corner] += a[i * PITCH + y + corner / 2 * SIDE]
                              * b[i * PITCH + x + corner % 2 * SIDE];
        for (int corner = 0; corner < 4; corner++) sums[corner] += runs[corner];
        SYNC();
    }
#pragma unroll
    for (int corner = 0; corner < 4; corner++) {
        const i64 i = row + y + corner / 2 * SIDE, j = column + x + corner % 2 * SIDE;
        if (i >= rows || j >= columns) continue;
        const i64 at = out_start + batch * out_batch + i * out_row + j;
        if (partial) partial[(task * rows + i) * columns + j] = sums[corner];
        else out[at] = (real)(accumulate ? out[at] + sums[corner] : sums[corner]);
    }
}

KERNEL add_parts(GLOBAL const double* partial, i64 parts, GLOBAL real* out, i64 out_row,
                 i64 out_batch, i64 out_start, i64 rows, i64 columns, i64 batches,
                 i64 accumulate) {
    const i64 area = rows * columns;
    FOR_EACH(i, batches * area) {
        const i64 batch = i / area, cell = i % area;
        const i64 at = out_start + batch * out_batch + cell / columns * out_row + cell % columns;
        double total = accumulate ? out[at] : 0;
        for (i64 part = 0; part < parts; part++)
            total += partial[(batch * parts + part) * area + cell];
        out[at] = (real)total;
    }
}
