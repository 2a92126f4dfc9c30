// Products of spectra. `table` has three numbers for each of `ndim` axes, the last axis first.

// left * right, or left * conj(right). The table holds the output's length and each input's step.
KERNEL multiply_spectra(GLOBAL const real* left_re, GLOBAL const real* left_im,
                        GLOBAL const real* right_re, GLOBAL const real* right_im,
                        GLOBAL real* out_re, GLOBAL real* out_im, i64 count,
                        GLOBAL const i64* table, i64 ndim, i64 conjugate) {
    FOR_EACH(i, count) {
        i64 left = 0, right = 0;
        for (i64 axis = 0, rest = i; axis < ndim; rest /= table[3 * axis], axis++) {
            left += rest % table[3 * axis] * table[3 * axis + 1];
            right += rest % table[3 * axis] * table[3 * axis + 2];
        }
        const real re = right_re[right], im = conjugate ? -right_im[right] : right_im[right];
        out_re[i] = left_re[left] * re - left_im[left] * im;
        out_im[i] = left_re[left] * im + left_im[left] * re;
    }
}

// Scale a spectrum in place by (1 + sigma * eigenvalue of -L)^power. The table holds the number of
// bins, the signal's length (0 along a batch axis) and whether mirror images are left out.
// If that spectrum is a cotangent's, then given x's, each group sums the partials of the scalars.
KERNEL smooth_spectrum(GLOBAL real* re, GLOBAL real* im, i64 count, GLOBAL const i64* table,
                       i64 ndim, GLOBAL const real* sigma, GLOBAL const real* power,
                       GLOBAL const real* x_re, GLOBAL const real* x_im, double scale,
                       GLOBAL double* by_sigma, GLOBAL double* by_power) {
    SHARED double scratch[SCRATCH];
    double along_sigma = 0, along_power = 0;
    FOR_EACH(i, count) {
        real eigenvalue = 0, weight = (real)scale;
        for (i64 axis = 0, rest = i; axis < ndim; rest /= table[3 * axis], axis++) {
            const i64 bin = rest % table[3 * axis], n = table[3 * axis + 1];
            if (!n) continue;
            const real chord = 2 * sinpi((real)smaller(bin, n - bin) / n);
            eigenvalue += chord * chord;
            if (table[3 * axis + 2] && bin != 0 && 2 * bin != n) weight *= 2;
        }
        const real base = 1 + sigma[0] * eigenvalue, gain = pow(base, power[0]);
        if (x_re) {
            const real term = weight * gain * (re[i] * x_re[i] + im[i] * x_im[i]);
            along_sigma += term * power[0] * eigenvalue / base;
            along_power += term * log(base);
        }
        re[i] *= gain;
        im[i] *= gain;
    }
    along_sigma = group_sum(scratch, along_sigma);
    along_power = group_sum(scratch, along_power);
    if (x_re && THREAD == 0) {
        by_sigma[GROUP_INDEX] = along_sigma;
        by_power[GROUP_INDEX] = along_power;
    }
}

// Cut each row, or pad it with zeros.
KERNEL resize(GLOBAL const real* x, GLOBAL real* out, i64 rows, i64 old_length, i64 length) {
    FOR_EACH(i, rows * length)
        out[i] = i % length < old_length ? x[i / length * old_length + i % length] : 0;
}
