// The Gaussian mixture. With z = L^-1 (x - mean) and u = L^-T z, a component's gradient is -u for
// x, u for the mean, and tril(u z^T) - diag(1 / L) for L. Both z and u are (M, D, N): a thread
// has one component and one point, and its neighbours have the next points.

#define NEGLIGIBLE 1e-30  // a smaller responsibility adds nothing to x, means and chol

// Fill a column of z, and return its squared length.
FUNCTION double whiten(GLOBAL const real* point, GLOBAL const real* mean, GLOBAL const real* chol,
                       GLOBAL real* z, i64 dims, i64 points) {
    double squares = 0;
    for (i64 i = 0; i < dims; i++) {
        double value = (double)point[i] - mean[i];
        for (i64 k = 0; k < i; k++) value -= (double)chol[i * dims + k] * z[k * points];
        value /= chol[i * dims + i];
        z[i * points] = (real)value;
        squares += value * value;
    }
    return squares;
}

// Each component's log normaliser, then 1 if the component is invalid.
KERNEL normalise(GLOBAL const real* weights, GLOBAL const real* chol, GLOBAL double* constants,
                 i64 count, i64 dims) {
    FOR_EACH(m, count) {
        double total = -0.91893853320467274 * dims;
        bool invalid = weights[m] < 0;
        for (i64 i = 0; i < dims; i++) {
            const double scale = chol[(m * dims + i) * dims + i];
            invalid = invalid || scale == 0;
            total -= log(fabs(scale));
        }
        constants[2 * m] = total;
        constants[2 * m + 1] = invalid;
    }
}

KERNEL component_logp(GLOBAL const real* x, GLOBAL const real* means, GLOBAL const real* chol,
                      GLOBAL const double* constants, GLOBAL real* z, GLOBAL real* components,
                      i64 count, i64 dims, i64 points) {
    FOR_EACH(i, count * points) {
        const i64 m = i / points, n = i % points;
        const double squares = whiten(x + n * dims, means + m * dims, chol + m * dims * dims,
                                      z + m * dims * points + n, dims, points);
        components[i] = (real)(constants[2 * m] - 0.5 * squares);
    }
}

KERNEL mixture_logp(GLOBAL const real* weights, GLOBAL const double* constants,
                    GLOBAL const real* components, GLOBAL real* logp, i64 count, i64 points) {
    FOR_EACH(n, points) {
        double peak = -1e308, total = 0;
        bool invalid = false;
        for (i64 m = 0; m < count; m++) {
            invalid = invalid || constants[2 * m + 1] != 0;
            if (weights[m] != 0) peak = fmax(peak, (double)components[m * points + n]);
        }
        for (i64 m = 0; m < count; m++)
            if (weights[m] != 0) total += weights[m] * exp(components[m * points + n] - peak);
        logp[n] = (real)(invalid ? -INF : peak + log(total));
    }
}

// Each point's slope along each weight, times its cotangent. The ratios of densities are
// normalised afresh: the rounding of a large logp would not cancel in them.
KERNEL weight_slopes(GLOBAL const real* weights, GLOBAL const real* cotangent,
                     GLOBAL const real* logp, GLOBAL const real* components,
                     GLOBAL double* slopes, i64 count, i64 points) {
    FOR_EACH(n, points) {
        double total = 0;
        for (i64 m = 0; m < count; m++) {
            const double level = logp[n], at = components[m * points + n];
            const double ratio = level == -INF ? 0 : exp(at - level);
            slopes[m * points + n] = ratio;
            if (weights[m] != 0) total += weights[m] * ratio;
        }
        const double scale = total == 0 ? 0 : cotangent[n] / total;
        for (i64 m = 0; m < count; m++) slopes[m * points + n] *= scale;
    }
}

// Fill z, and u times the point's share of the cotangent, which replaces its slope.
KERNEL solve(GLOBAL const real* x, GLOBAL const real* weights, GLOBAL const real* means,
             GLOBAL const real* chol, GLOBAL const real* cotangent, GLOBAL double* slopes,
             GLOBAL real* z, GLOBAL real* u, i64 count, i64 dims, i64 points) {
    FOR_EACH(at, count * points) {
        const i64 m = at / points, n = at % points, column = m * dims * points + n;
        GLOBAL const real* factor = chol + m * dims * dims;
        const double seed = weights[m] * slopes[at];
        const bool idle = weights[m] == 0 || fabs(seed) <= NEGLIGIBLE * fabs((double)cotangent[n]);
        slopes[at] = idle ? 0 : seed;
        if (idle) {
            for (i64 i = 0; i < dims; i++) z[column + i * points] = u[column + i * points] = 0;
            continue;
        }
        whiten(x + n * dims, means + m * dims, factor, z + column, dims, points);
        for (i64 i = dims - 1; i >= 0; i--) {
            double value = seed * z[column + i * points];
            for (i64 k = i + 1; k < dims; k++)
                value -= (double)factor[k * dims + i] * u[column + k * points];
            u[column + i * points] = (real)(value / factor[i * dims + i]);
        }
    }
}

KERNEL sum_components(GLOBAL const real* u, GLOBAL real* by_x, i64 count, i64 dims, i64 points) {
    FOR_EACH(at, dims * points) {
        double total = 0;
        for (i64 m = 0; m < count; m++) total -= u[m * dims * points + at];
        by_x[at % points * dims + at / points] = (real)total;
    }
}

// `by_chol` arrives holding u z^T.
KERNEL finish_chol(GLOBAL const real* chol, GLOBAL const double* masses, GLOBAL real* by_chol,
                   i64 count, i64 dims) {
    FOR_EACH(at, count * dims * dims) {
        const i64 column = at % dims, row = at / dims % dims;
        const double mass = masses[at / (dims * dims)];
        if (column > row) by_chol[at] = 0;
        if (column == row && mass != 0) by_chol[at] = (real)(by_chol[at] - mass / chol[at]);
    }
}
