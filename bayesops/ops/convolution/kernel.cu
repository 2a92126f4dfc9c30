// Linear convolution over the last three axes of (S, P or 1, Q or 1, ...) arrays.

// out[i] = source[sign * i + shift], or 0 outside the source. Their boxes are m and n.
KERNEL copy_box(GLOBAL const real* source, GLOBAL real* out, i64 count, i64 n0, i64 n1, i64 n2,
                i64 m0, i64 m1, i64 m2, i64 shift0, i64 shift1, i64 shift2, i64 sign) {
    FOR_EACH(i, count) {
        const i64 i2 = sign * (i % m2) + shift2, i1 = sign * (i / m2 % m1) + shift1;
        const i64 i0 = sign * (i / (m2 * m1) % m0) + shift0, row = i / (m2 * m1 * m0);
        const bool inside = i0 >= 0 && i0 < n0 && i1 >= 0 && i1 < n1 && i2 >= 0 && i2 < n2;
        out[i] = inside ? source[((row * n0 + i0) * n1 + i1) * n2 + i2] : 0;
    }
}

// The sum of taps[j] * signal[t + j], for j from `first` to before `last` in the flattened taps.
// Their boxes are n and k.
FUNCTION double sum_at(GLOBAL const real* signal, GLOBAL const real* taps, i64 first, i64 last,
                       i64 n0, i64 n1, i64 n2, i64 k1, i64 k2, i64 t0, i64 t1, i64 t2) {
    i64 j2 = first % k2, j1 = first / k2 % k1, j0 = first / (k2 * k1);
    double total = 0;
    for (i64 j = first; j < last; j++) {
        const i64 i0 = t0 + j0, i1 = t1 + j1, i2 = t2 + j2;
        if (i0 >= 0 && i0 < n0 && i1 >= 0 && i1 < n1 && i2 >= 0 && i2 < n2)
            total += taps[j] * signal[(i0 * n1 + i1) * n2 + i2];
        if (++j2 == k2) j2 = 0, j1++;
        if (j1 == k1) j1 = 0, j0++;
    }
    return total;
}

// Which member of an (S, P or 1, Q or 1) batch goes with a row of the whole (S, P, Q).
FUNCTION i64 member(i64 row, i64 own_p, i64 own_q, i64 all_p, i64 all_q) {
    return (row / (all_q * all_p) * own_p + row / all_q % all_p % own_p) * own_q + row % all_q % own_q;
}

// sums[part, t] = the sum over that part of the taps of taps[j] * signals[t + j + shift].
// The boxes of the signals, the taps and the sums are n, k and m.
KERNEL correlate(GLOBAL const real* signals, GLOBAL const real* taps, GLOBAL double* sums,
                 i64 count, i64 parts, i64 signal_p, i64 signal_q, i64 n0, i64 n1, i64 n2,
                 i64 tap_p, i64 tap_q, i64 k0, i64 k1, i64 k2, i64 m0, i64 m1, i64 m2,
                 i64 shift0, i64 shift1, i64 shift2) {
    const i64 all_p = larger(signal_p, tap_p), all_q = larger(signal_q, tap_q);
    const i64 size = k0 * k1 * k2, share = (size + parts - 1) / parts;
    FOR_EACH(i, count * parts) {
        const i64 t = i % count, first = i / count * share, row = t / (m2 * m1 * m0);
        sums[i] = sum_at(signals + member(row, signal_p, signal_q, all_p, all_q) * n0 * n1 * n2,
                         taps + member(row, tap_p, tap_q, all_p, all_q) * size,
                         first, smaller(first + share, size), n0, n1, n2, k1, k2,
                         t / (m2 * m1) % m0 + shift0, t / m2 % m1 + shift1, t % m2 + shift2);
    }
}

KERNEL square(GLOBAL const real* values, GLOBAL real* squares, i64 count) {
    FOR_EACH(i, count) squares[i] = values[i] * values[i];
}

// Sum again each of the FFT's results that is too small to trust, or not finite: see cpu.py.
// An energy is a member's sum of squares. The other arguments are those of `correlate`.
KERNEL sum_again(GLOBAL const real* signals, GLOBAL const real* taps, GLOBAL real* out,
                 GLOBAL const real* signal_energies, GLOBAL const real* tap_energies,
                 i64 count, i64 signal_p, i64 signal_q, i64 n0, i64 n1, i64 n2,
                 i64 tap_p, i64 tap_q, i64 k0, i64 k1, i64 k2, i64 m0, i64 m1, i64 m2,
                 i64 shift0, i64 shift1, i64 shift2) {
    const i64 all_p = larger(signal_p, tap_p), all_q = larger(signal_q, tap_q), size = k0 * k1 * k2;
    const real least_trusted = (real)(sizeof(real) == 4 ? 1e-6 : 1e-8);
    FOR_EACH(t, count) {
        const i64 row = t / (m2 * m1 * m0);
        const i64 signal = member(row, signal_p, signal_q, all_p, all_q);
        const i64 filter = member(row, tap_p, tap_q, all_p, all_q);
        const real least = least_trusted * sqrt(signal_energies[signal]) * sqrt(tap_energies[filter]);
        if (!(fabs(out[t]) > least && isfinite(out[t])))
            out[t] = (real)sum_at(signals + signal * n0 * n1 * n2, taps + filter * size, 0, size,
                                  n0, n1, n2, k1, k2, t / (m2 * m1) % m0 + shift0,
                                  t / m2 % m1 + shift1, t % m2 + shift2);
    }
}
