// Radial basis functions of (N, C, P) arrays. The host defines POINTS, a thread's share of a tile.
// There is one of `widths` for each node, or one for all.

KERNEL evaluate(GLOBAL const real* x, GLOBAL const real* weights, GLOBAL const real* mu,
                GLOBAL const real* sigma, GLOBAL real* out, i64 count, i64 channels, i64 step,
                i64 nodes, i64 widths) {
    const real first_scale = widths ? 1 / sigma[0] : 0;
    FOR_EACH(i, count) {
        GLOBAL const real* heights = weights + i / step % channels * nodes;
        const real point = x[i];
        double total = 0;
        for (i64 j = 0; j < nodes; j++) {
            const real z = (point - mu[j]) * (widths > 1 ? 1 / sigma[j] : first_scale);
            total += heights[j] * exp(z * z * (real)-0.5);
        }
        out[i] = (real)total;
    }
}

// A group takes one tile of one channel, and writes its sums for weights, mu and sigma.
KERNEL pull_back(GLOBAL const real* x, GLOBAL const real* weights, GLOBAL const real* mu,
                 GLOBAL const real* sigma, GLOBAL const real* cotangent, GLOBAL real* by_x,
                 GLOBAL double* by_weights, GLOBAL double* by_mu, GLOBAL double* by_sigma,
                 i64 samples, i64 channels, i64 step, i64 nodes, i64 widths, i64 tiles) {
    SHARED double scratch[SCRATCH];
    const i64 channel = GROUP_INDEX / tiles, first = GROUP_INDEX % tiles * POINTS * GROUP + THREAD;
    i64 places[POINTS];
    real points[POINTS], d_outs[POINTS];
    double slopes[POINTS], spread = 0;
#pragma unroll
    for (int p = 0; p < POINTS; p++) {
        const i64 i = first + p * GROUP;
        places[p] = i < samples * step ? (i / step * channels + channel) * step + i % step : -1;
        points[p] = places[p] < 0 ? 0 : x[places[p]];
        d_outs[p] = places[p] < 0 ? 0 : cotangent[places[p]];
        slopes[p] = 0;
    }
    for (i64 j = 0; j < nodes; j++) {
        const real height = weights[channel * nodes + j], scale = 1 / sigma[widths > 1 ? j : 0];
        double masses = 0, moments = 0;
#pragma unroll
        for (int p = 0; p < POINTS; p++) {
            if (places[p] < 0) continue;
            const real z = (points[p] - mu[j]) * scale, mass = d_outs[p] * exp(z * z * (real)-0.5);
            const real moment = mass * z * height;
            masses += mass;
            moments += moment;
            slopes[p] -= moment * scale;
            spread += moment * z * scale;
        }
        masses = group_sum(scratch, masses);
        moments = group_sum(scratch, moments);
        if (THREAD == 0 && by_weights) by_weights[GROUP_INDEX * nodes + j] = masses;
        if (THREAD == 0 && by_mu) by_mu[GROUP_INDEX * nodes + j] = (real)moments * scale;
        if (widths > 1) {
            spread = group_sum(scratch, spread);
            if (THREAD == 0 && by_sigma) by_sigma[GROUP_INDEX * nodes + j] = spread;
            spread = 0;
            SYNC();
        }
        SYNC();
    }
#pragma unroll
    for (int p = 0; p < POINTS; p++)
        if (by_x && places[p] >= 0) by_x[places[p]] = (real)slopes[p];
    spread = group_sum(scratch, spread);
    if (THREAD == 0 && by_sigma && widths == 1) by_sigma[GROUP_INDEX] = spread;
}
