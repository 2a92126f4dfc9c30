// The Gaussian mixture. With z = L^-1 (x - mean) and u = L^-T z, a component's gradient is -u for
// x, u for the mean, and tril(u z^T) - diag(1 / L) for L. Both z and u are (M, D, N): a thread
// has one component and one point, and its neighbours have the next points.

#define LOWEST ((real)(sizeof(real) == 4 ? -3.4028234e38 : -1e308))
#define NEGLIGIBLE ((real)1e-30)  // a smaller responsibility adds nothing to x, means and chol

// Fill a column of z, and return its squared length.
FUNCTION real whiten(GLOBAL const real* point, GLOBAL const real* mean, GLOBAL const real* chol,
                       GLOBAL real* z, i64 dims, i64 points) {
    real squares = 0;
    for (i64 i = 0; i < dims; i++) {
        real value = point[i] - mean[i];
        for (i64 k = 0; k < i; k++) value -= chol[i * dims + k] * z[k * points];
        value /= chol[i * dims + i];
        z[i * points] = value;
        squares += value * value;
    }
    return squares;
}

// Each component's log normaliser, then 1 if the component is invalid.
KERNEL normalise(GLOBAL const real* weights, GLOBAL const real* chol, GLOBAL real* constants,
                 i64 count, i64 dims) {
    FOR_EACH(m, count) {
        double total = (real)-0.91893853320467274 * dims;
        bool invalid = weights[m] < 0;
        for (i64 i = 0; i < dims; i++) {
            const real scale = chol[(m * dims + i) * dims + i];
            invalid = invalid || scale == 0;
            total -= log(fabs(scale));
        }
        constants[2 * m] = (real)total;
        constants[2 * m + 1] = invalid;
    }
}

KERNEL component_logp(GLOBAL const real* x, GLOBAL const real* means, GLOBAL const real* chol,
                      GLOBAL const real* constants, GLOBAL real* z, GLOBAL real* components,
                      i64 count, i64 dims, i64 points) {
    FOR_EACH(i, count * points) {
        const i64 m = i / points, n = i % points;
        const real squares = whiten(x + n * dims, means + m * dims, chol + m * dims * dims,
                                      z + m * dims * points + n, dims, points);
        components[i] = constants[2 * m] - squares / 2;
    }
}

KERNEL mixture_logp(GLOBAL const real* weights, GLOBAL const real* constants,
                    GLOBAL const real* components, GLOBAL real* logp, i64 count, i64 points) {
    FOR_EACH(n, points) {
        real peak = LOWEST, total = 0;
        bool invalid = false;
        for (i64 m = 0; m < count; m++) {
            invalid = invalid || constants[2 * m + 1] != 0;
            if (weights[m] != 0) peak = fmax(peak, components[m * points + n]);
        }
        for (i64 m = 0; m < count; m++)
            if (weights[m] != 0) total += weights[m] * exp(components[m * points + n] - peak);
        logp[n] = invalid ? -(real)INF : peak + log(total);
    }
}

// Each point's slope along each weight, times its cotangent. The ratios of densities are
// normalised afresh: the rounding of a large logp would not cancel in them.
KERNEL weight_slopes(GLOBAL const real* weights, GLOBAL const real* cotangent,
                     GLOBAL const real* logp, GLOBAL const real* components,
                     GLOBAL real* slopes, i64 count, i64 points) {
    FOR_EACH(n, points) {
        real total = 0;
        for (i64 m = 0; m < count; m++) {
            const real level = logp[n], at = components[m * points + n];
            const real ratio = level == -(real)INF ? 0 : exp(at - level);
            slopes[m * points + n] = ratio;
            if (weights[m] != 0) total += weights[m] * ratio;
        }
        const real scale = total == 0 ? 0 : cotangent[n] / total;
        for (i64 at = n; at < count * points; at += points)  // a zero weight's ratio can overflow
            slopes[at] = scale == 0 && isinf(slopes[at]) ? 0 : scale * slopes[at];
    }
}

// Fill z, and u times the point's share of the cotangent, which replaces its slope.
KERNEL solve(GLOBAL const real* x, GLOBAL const real* weights, GLOBAL const real* means,
             GLOBAL const real* chol, GLOBAL const real* cotangent, GLOBAL real* slopes,
             GLOBAL real* z, GLOBAL real* u, i64 count, i64 dims, i64 points) {
    FOR_EACH(at, count * points) {
        const i64 m = at / points, n = at % points, column = m * dims * points + n;
        GLOBAL const real* factor = chol + m * dims * dims;
        const real seed = weights[m] * slopes[at];
        const bool idle = weights[m] == 0 || fabs(seed) <= NEGLIGIBLE * fabs(cotangent[n]);
        slopes[at] = idle ? 0 : seed;
        if (idle) {
            for (i64 i = 0; i < dims; i++) z[column + i * points] = u[column + i * points] = 0;
            continue;
        }
        whiten(x + n * dims, means + m * dims, factor, z + column, dims, points);
        for (i64 i = dims - 1; i >= 0; i--) {
            real value = seed * z[column + i * points];
            for (i64 k = i + 1; k < dims; k++)
                value -= factor[k * dims + i] * u[column + k * points];
            u[column + i * points] = value / factor[i * dims + i];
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
KERNEL finish_chol(GLOBAL const real* chol, GLOBAL const real* masses, GLOBAL real* by_chol,
                   i64 count, i64 dims) {
    FOR_EACH(at, count * dims * dims) {
        const i64 column = at % dims, row = at / dims % dims;
        const real mass = masses[at / (dims * dims)];
        if (column > row) by_chol[at] = 0;
        if (column == row && mass != 0) by_chol[at] -= mass / chol[at];
    }
}
