// Local response normalisation of (N, C, P) arrays. A thread has one element, and sums its window
// afresh: a running sum would lose small channels after a large one.

FUNCTION real window_energy(GLOBAL const real* x, i64 channel, i64 channels, i64 step, i64 size) {
    const i64 last = smaller((size - 1) / 2, channels - 1 - channel);
    real energy = 0;
    for (i64 shift = -smaller(size / 2, channel); shift <= last; shift++)
        energy += x[shift * step] * x[shift * step];
    return energy;
}

KERNEL normalise(GLOBAL const real* x, GLOBAL const real* alpha, GLOBAL const real* beta,
                 GLOBAL const real* k, GLOBAL real* out, i64 count, i64 channels, i64 step,
                 i64 size) {
    const real gain = alpha[0] / size;
    FOR_EACH(i, count) {
        const real energy = window_energy(x + i, i / step % channels, channels, step, size);
        out[i] = x[i] * exp(-beta[0] * log(k[0] + gain * energy));
    }
}

// Each group's sums for the scalars. For x: the direct term, and the cotangent of the power's base.
KERNEL pull_back(GLOBAL const real* x, GLOBAL const real* alpha, GLOBAL const real* beta,
                 GLOBAL const real* k, GLOBAL const real* cotangent, GLOBAL real* by_x,
                 GLOBAL real* by_base, GLOBAL double* by_alpha, GLOBAL double* by_beta,
                 GLOBAL double* by_k, i64 count, i64 channels, i64 step, i64 size) {
    SHARED double scratch[SCRATCH];
    const real gain = alpha[0] / size;
    double along_gain = 0, along_beta = 0, along_k = 0;
    FOR_EACH(i, count) {
        const real energy = window_energy(x + i, i / step % channels, channels, step, size);
        const real base = k[0] + gain * energy, log_base = log(base);
        const real direct = cotangent[i] * exp(-beta[0] * log_base);
        const real d_base = -beta[0] * direct * x[i] / base;
        along_gain += d_base * energy;
        along_beta -= direct * x[i] * log_base;
        along_k += d_base;
        if (by_x) {
            by_x[i] = direct;
            by_base[i] = d_base;
        }
    }
    along_gain = group_sum(scratch, along_gain);
    along_beta = group_sum(scratch, along_beta);
    along_k = group_sum(scratch, along_k);
    if (THREAD == 0) {
        by_alpha[GROUP_INDEX] = (real)along_gain / size;
        by_beta[GROUP_INDEX] = along_beta;
        by_k[GROUP_INDEX] = along_k;
    }
}

// Add what reaches x through the windows that it lies in.
KERNEL add_neighbours(GLOBAL const real* x, GLOBAL const real* alpha, GLOBAL const real* by_base,
                      GLOBAL real* by_x, i64 count, i64 channels, i64 step, i64 size) {
    FOR_EACH(i, count) {
        const i64 channel = i / step % channels, last = smaller(size / 2, channels - 1 - channel);
        real total = 0;
        for (i64 shift = -smaller((size - 1) / 2, channel); shift <= last; shift++)
            total += by_base[i + shift * step];
        by_x[i] += 2 * alpha[0] / size * x[i] * total;
    }
}
