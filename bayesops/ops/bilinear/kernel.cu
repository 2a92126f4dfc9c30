// Count sketches and the products of their spectra. No sum is scattered, so each has a fixed order.

// List the features by bucket in `order`; bucket k has those from starts[k] to starts[k + 1].
KERNEL sort_buckets(GLOBAL const i64* buckets, GLOBAL i64* order, GLOBAL i64* starts,
                    i64 features, i64 size) {
    FOR_EACH(i, features + size + 1) {
        const bool is_feature = i < features;
        const i64 bucket = is_feature ? buckets[i] : i - features, ties = is_feature ? i : 0;
        i64 earlier = 0;
        for (i64 other = 0; other < features; other++)
            earlier += buckets[other] < bucket || (buckets[other] == bucket && other < ties);
        if (is_feature) order[earlier] = i;
        else starts[bucket] = earlier;
    }
}

KERNEL sketch(GLOBAL const real* x, GLOBAL const i64* signs, GLOBAL const i64* order,
              GLOBAL const i64* starts, GLOBAL real* out, i64 rows, i64 features, i64 size) {
    FOR_EACH(i, rows * size) {
        const i64 bucket = i % size, row = i / size * features;
        double total = 0;
        for (i64 at = starts[bucket]; at < starts[bucket + 1]; at++)
            total += (real)signs[order[at]] * x[row + order[at]];
        out[i] = (real)total;
    }
}

// The adjoint of `sketch`.
KERNEL unsketch(GLOBAL const real* source, GLOBAL const i64* buckets, GLOBAL const i64* signs,
                GLOBAL real* out, i64 rows, i64 features, i64 size) {
    FOR_EACH(i, rows * features) {
        const i64 bucket = buckets[i % features];
        const bool inside = 0 <= bucket && bucket < size;
        out[i] = inside ? (real)signs[i % features] * source[i / features * size + bucket] : 0;
    }
}

// spectra = other * (spectra or its conjugate) / size. `repeats` rows share each row of `other`.
KERNEL multiply_spectra(GLOBAL real* spectra, GLOBAL const real* other, i64 rows, i64 repeats,
                        i64 size, i64 conjugate) {
    const i64 bins = size / 2 + 1;
    FOR_EACH(i, rows * bins) {
        const i64 bin = i % bins, at = i / bins / repeats * bins + bin;
        const real re = spectra[2 * i], im = conjugate ? -spectra[2 * i + 1] : spectra[2 * i + 1];
        const real imaginary = re * other[2 * at + 1] + im * other[2 * at];
        spectra[2 * i] = (re * other[2 * at] - im * other[2 * at + 1]) / size;
        spectra[2 * i + 1] = bin == 0 || 2 * bin == size ? 0 : imaginary / size;
    }
}
