// Fourier transforms of rows. A row holds real numbers (one part) or complex ones (two parts).

// exp(2 pi i k / n)
KERNEL fill_roots(GLOBAL real* roots, i64 n) {
    FOR_EACH(k, n) {
        const real angle = (real)(2 * (2 * k > n ? k - n : k)) / n;  // a small one rounds least
        roots[2 * k] = cospi(angle);
        roots[2 * k + 1] = sinpi(angle);
    }
}

// One Stockham pass: join transforms of length `done` in sets of `radix`. A thread has one output.
KERNEL butterfly(GLOBAL const real* source, GLOBAL real* out, GLOBAL const real* roots,
                 i64 rows, i64 n, i64 done, i64 radix, double sign) {
    const i64 joined = done * radix, gap = n / radix, stride = n / joined;
    FOR_EACH(i, rows * n) {
        const i64 place = i % n, bin = place % joined;
        i64 at = i - place + place / joined * done + bin % done, turn = 0;
        real re = 0, im = 0;
        for (i64 term = 0; term < radix; term++, at += gap) {
            const real c = roots[2 * turn], s = (real)sign * roots[2 * turn + 1];
            re += source[2 * at] * c - source[2 * at + 1] * s;
            im += source[2 * at] * s + source[2 * at + 1] * c;
            turn += bin * stride;
            if (turn >= n) turn -= n;
        }
        out[2 * i] = re;
        out[2 * i + 1] = im;
    }
}

// Multiply by Bluestein's chirp exp(sign pi i k^2 / n), from the roots of 2 n, and pad or cut each
// row. Rows of `out` beyond `rows` get the filter: the conjugate chirp, wrapped around.
KERNEL chirp(GLOBAL const real* source, i64 rows, i64 length, GLOBAL real* out, i64 out_rows,
             i64 out_length, GLOBAL const real* roots, i64 n, double sign, double scale) {
    FOR_EACH(i, out_rows * out_length) {
        const i64 row = i / out_length, place = i % out_length;
        const i64 k = row < rows ? place : smaller(place, out_length - place);
        real re = 0, im = 0;
        if (k < n) {
            const i64 turn = k * k % (2 * n), at = row * length + k;
            const real c = (real)scale * roots[2 * turn];
            const real s = (real)scale * (real)sign * roots[2 * turn + 1];
            re = row < rows ? source[2 * at] * c - source[2 * at + 1] * s : c;
            im = row < rows ? source[2 * at] * s + source[2 * at + 1] * c : -s;
        }
        out[2 * i] = re;
        out[2 * i + 1] = im;
    }
}

// Multiply each of `rows` rows by the one that follows them.
KERNEL apply_filter(GLOBAL real* spectra, i64 rows, i64 n) {
    FOR_EACH(i, rows * n) {
        const i64 at = rows * n + i % n;
        const real re = spectra[2 * i], im = spectra[2 * i + 1];
        spectra[2 * i] = re * spectra[2 * at] - im * spectra[2 * at + 1];
        spectra[2 * i + 1] = re * spectra[2 * at + 1] + im * spectra[2 * at];
    }
}

// Add or drop imaginary parts, and cut each row or extend it with its conjugate mirror image.
KERNEL recast(GLOBAL const real* source, i64 length, i64 parts, GLOBAL real* out, i64 out_length,
              i64 out_parts, i64 rows) {
    FOR_EACH(i, rows * out_length) {
        const i64 k = i % out_length;
        const i64 at = parts * (i / out_length * length + (k < length ? k : out_length - k));
        out[out_parts * i] = source[at];
        if (out_parts == 2)
            out[2 * i + 1] = parts == 1 ? 0 : k < length ? source[at + 1] : -source[at + 1];
    }
}

// Move between (before, n, after) arrays `re` and `im`, which may be null, and rows along the
// middle axis. A tile, `width` wide, turns in shared memory, so that both sides are coalesced.
// If these are the bins of a real signal of length `signal`, those without a mirror image are
// made real, and take `edge_scale` in place of `scale`.
KERNEL transpose(GLOBAL real* re, GLOBAL real* im, GLOBAL real* rows, i64 to_rows, i64 before,
                 i64 n, i64 after, i64 width, i64 signal, double scale, double edge_scale) {
    SHARED real tile[2][GROUP + GROUP / 16];
    const int span = (int)width, height = GROUP / span, parts = im ? 2 : 1;
    const i64 strips = (after + span - 1) / span;
    for (int writing = 0; writing < 2; writing++) {
        const bool in_rows = writing == (int)to_rows;
        const int x = in_rows ? THREAD / height : THREAD % span;
        const int y = in_rows ? THREAD % height : THREAD / span, cell = x * (height + 1) + y;
        const i64 line = GROUP_INDEX / strips * height + y, b = GROUP_INDEX % strips * span + x;
        if (line < before * n && b < after) {
            const i64 k = line % n, place = ((line / n * after + b) * n + k) * parts;
            const bool edge = signal && (k == 0 || 2 * k == signal);
            for (int part = 0; part < parts; part++) {
                GLOBAL real* value = in_rows ? rows + place + part
                                             : (part ? im : re) + line * after + b;
                if (!writing) tile[part][cell] = *value;
                else if (edge) *value = part ? 0 : tile[0][cell] * (real)edge_scale;
                else *value = tile[part][cell] * (real)scale;
            }
        }
        SYNC();
    }
}
