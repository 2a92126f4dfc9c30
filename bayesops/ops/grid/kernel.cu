// Grid sampling. A thread has one point: it finds the taps along each axis, then runs over the
// channels. The host defines DIMS and TAPS. Axis 0 is x.

enum { ZEROS, BORDER, REFLECTION };
#define OUTSIDE (-((i64)1 << 60))  // an offset that stays negative whatever the other axes add
#define A ((real)-0.75)  // the free parameter of Keys' cubic
#define CORNERS (DIMS == 2 ? TAPS * TAPS : TAPS * TAPS * TAPS)

typedef struct {
    i64 offset[DIMS][TAPS];
    real weight[DIMS][TAPS], slope[DIMS][TAPS];
} Taps;

// A position in pixels, near the image or else NaN, and its slope along the coordinate.
FUNCTION real pixel(real coordinate, i64 size, i64 padding, i64 aligned, real* slope) {
    const real span = (real)larger(size - aligned, 0), low = aligned ? 0 : (real)-0.5;
    *slope = span / 2;
    if (span == 0) return coordinate != coordinate ? coordinate : low;
    // Rounded here, and not fused with the next sum, so that ties fall as they do on the CPU.
    real distance = fma(coordinate + 1, *slope, (real)0);
    if (padding == REFLECTION) {
        if (distance < 0) *slope = -*slope;
        distance = fabs(distance);
        if (distance >= 2 * span) distance = fmod(distance, 2 * span);
        if (distance > span) *slope = -*slope;
        return (distance > span ? 2 * span - distance : distance) + low;
    }
    const real position = distance + low;
    if (!(position < -3 || position > span + 3)) return position;
    *slope = 0;
    return position < 0 ? -3 : span + 3;
}

// The pixel at or before a position, or with one tap the nearest.
FUNCTION real anchor_of(real position) { return TAPS == 1 ? rint(position) : floor(position); }

// The same reflection as in `pixel`, but without rounding, since no step makes the coordinate larger.
FUNCTION real reflected(real coordinate, real* sign) {
    if (coordinate < -1) coordinate = -2 - coordinate, *sign = -*sign;
    if (coordinate >= 3) coordinate = fmod(coordinate, (real)4);
    if (coordinate >= 3) coordinate -= 4;
    if (coordinate > 1) coordinate = 2 - coordinate, *sign = -*sign;
    return coordinate;
}

// How far a coordinate lies beyond its anchor, or NaN. In float32 a position in a wide image has few
// digits left for that, so it is found again from the coordinate, with one rounding.
FUNCTION real locate(real coordinate, i64 size, i64 padding, i64 aligned, real* anchor, real* slope) {
    const bool is_single = sizeof(real) == 4;
    real sign = 1;
    if (is_single && padding == REFLECTION && size > aligned) coordinate = reflected(coordinate, &sign);
    const real position = pixel(coordinate, size, padding, aligned, slope);
    *anchor = anchor_of(position);
    if (!is_single || *slope == 0) return position - *anchor;
    const real beyond = fma(coordinate, *slope, (real)(size - 1) / 2 - *anchor);
    *anchor += anchor_of(beyond);
    *slope *= sign;
    return beyond - anchor_of(beyond);
}

FUNCTION i64 padded_offset(i64 index, i64 size, i64 stride, i64 padding, i64 aligned) {
    if (0 <= index && index < size) return index * stride;
    if (padding == ZEROS || size == 0) return OUTSIDE;
    if (padding == BORDER) return index < 0 ? 0 : (size - 1) * stride;
    const i64 period = larger(2 * (size - aligned), 1), phase = (index % period + period) % period;
    return (phase < size ? phase : period - phase - !aligned) * stride;
}

// A tap's weight at a signed distance from the point, and the slope of that weight.
FUNCTION real tap_weight(real distance, int tap, real* slope) {
    const real d = fabs(distance), sign = 2 * tap < TAPS ? 1 : -1;
    const bool outer = tap == 0 || tap == 3;
    if (TAPS < 4) {
        *slope = TAPS == 1 ? 0 : -sign;
        return TAPS == 1 ? 1 : 1 - d;
    }
    *slope = sign * (outer ? A * (d - 2) * (3 * d - 4) : d * (3 * (A + 2) * d - 2 * (A + 3)));
    return outer ? A * (d - 1) * (d - 2) * (d - 2) : ((A + 2) * d - (A + 3)) * d * d + 1;
}

// A point without a position gets no taps, and NaN for its first weight.
FUNCTION void find_taps(Taps* taps, GLOBAL const real* point, i64 depth, i64 height, i64 width,
                        i64 padding, i64 aligned) {
#pragma unroll
    for (int axis = 0; axis < DIMS; axis++) {
        const i64 size = axis == 0 ? width : axis == 1 ? height : depth;
        const i64 stride = axis == 0 ? 1 : axis == 1 ? width : width * height;
        real anchor, rate, slope;
        const real beyond = locate(point[axis], size, padding, aligned, &anchor, &rate);
        const bool lost = beyond != beyond;
        const i64 first = lost ? 0 : (i64)anchor - (TAPS == 4);
#pragma unroll
        for (int tap = 0; tap < TAPS; tap++) {
            const real weight = tap_weight(beyond - (tap - (TAPS == 4)), tap, &slope);
            const i64 offset = padded_offset(first + tap, size, stride, padding, aligned);
            taps->offset[axis][tap] = lost ? OUTSIDE : offset;
            taps->weight[axis][tap] = !lost ? weight : tap == 0 ? beyond : 0;
            taps->slope[axis][tap] = lost ? 0 : slope * rate;
        }
    }
}

FUNCTION int tap_of(int corner, int axis) {
    return (axis == 0 ? corner : axis == 1 ? corner / TAPS : corner / (TAPS * TAPS)) % TAPS;
}

FUNCTION i64 corner_offset(const Taps* taps, int corner) {
    i64 offset = 0;
#pragma unroll
    for (int axis = 0; axis < DIMS; axis++) offset += taps->offset[axis][tap_of(corner, axis)];
    return offset;
}

// The corner's weight, or with `along` of 0 or more, its slope along that axis.
FUNCTION real corner_weight(const Taps* taps, int corner, int along) {
    real weight = 1;
#pragma unroll
    for (int axis = 0; axis < DIMS; axis++) {
        const int tap = tap_of(corner, axis);
        weight *= axis == along ? taps->slope[axis][tap] : taps->weight[axis][tap];
    }
    return weight;
}

KERNEL sample(GLOBAL const real* x, GLOBAL const real* grid, GLOBAL real* out, i64 samples,
              i64 channels, i64 points, i64 depth, i64 height, i64 width, i64 padding,
              i64 aligned) {
    FOR_EACH(i, samples * points) {
        Taps taps;
        find_taps(&taps, grid + i * DIMS, depth, height, width, padding, aligned);
        for (i64 c = 0, image = i / points * channels; c < channels; c++, image++) {
            real total = 0;
#pragma unroll
            for (int corner = 0; corner < CORNERS; corner++) {
                const i64 at = corner_offset(&taps, corner);
                const real value = at < 0 ? 0 : x[image * depth * height * width + at];
                total += corner_weight(&taps, corner, -1) * value;
            }
            out[image * points + i % points] = total;
        }
    }
}

// Many points may read one pixel, so `by_x` is summed atomically, in no fixed order.
KERNEL pull_back(GLOBAL const real* x, GLOBAL const real* grid, GLOBAL const real* cotangent,
                 GLOBAL double* by_x, GLOBAL real* by_grid, i64 samples, i64 channels, i64 points,
                 i64 depth, i64 height, i64 width, i64 padding, i64 aligned) {
    FOR_EACH(i, samples * points) {
        Taps taps;
        find_taps(&taps, grid + i * DIMS, depth, height, width, padding, aligned);
        double slopes[3] = {0, 0, 0};
        const real first_weight = corner_weight(&taps, 0, -1);
        const i64 live = first_weight == first_weight ? channels : 0;  // no position, no gradient
        for (i64 c = 0, image = i / points * channels; c < live; c++, image++) {
            const real d_out = cotangent[image * points + i % points];
            const i64 origin = image * depth * height * width;
#pragma unroll
            for (int corner = 0; corner < CORNERS; corner++) {
                const i64 at = corner_offset(&taps, corner);
                if (by_x && at >= 0)
                    add_atomically(by_x + origin + at, d_out * corner_weight(&taps, corner, -1));
                if (!by_grid || TAPS == 1) continue;
                const real value = d_out * (at < 0 ? 0 : x[origin + at]);
#pragma unroll
                for (int axis = 0; axis < DIMS; axis++)
                    slopes[axis] += corner_weight(&taps, corner, axis) * value;
            }
        }
#pragma unroll
        for (int axis = 0; axis < DIMS; axis++)
            if (by_grid) by_grid[i * DIMS + axis] = (real)slopes[axis];
    }
}

// A row (x, y[, z], 1) for each point of a regular grid.
KERNEL regular_grid(GLOBAL real* out, i64 depth, i64 height, i64 width, i64 aligned) {
    FOR_EACH(i, depth * height * width * (DIMS + 1)) {
        const i64 point = i / (DIMS + 1), axis = i % (DIMS + 1);
        const i64 size = axis == 0 ? width : axis == 1 ? height : depth;
        const i64 index = point / (axis == 0 ? 1 : axis == 1 ? width : width * height) % size;
        const real position = (real)(2 * index + 1 - size) / larger(size - aligned, 1);
        out[i] = axis == DIMS ? 1 : position;
    }
}
