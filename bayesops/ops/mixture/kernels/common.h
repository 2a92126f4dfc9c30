// What the kernels of the mixture likelihood share.
//
// With e = exp(logits), Z its sum over genes, w the mixture and u the slope of logp along w,
//
//     w = sum_j gain_j e_j,    gain_j = weight_j / Z_j,    slope_j = (e_j . u) / Z_j,
//
// and the cotangent of the logits is gain_j e_j (u - slope_j). So there are three sums over genes,
// each of which needs the one before. Each has a file: exponentials.cu, likelihood.cu and
// pull_back.cu. In each, one kernel sums tiles of `span` genes, and another adds up the tiles.
//
// Without `normalize`, gain_j is the weight and the cotangent has no slope_j. Z then only tells
// whether a sample is in range.
//
// With a mask, the multinomial and the log-determinant use w / W, where W is the sum of w over the
// kept cells: see masks.py.
//
// A sample that leaves the range of `real` is `troubled`, and is left to log_space.cu.
//
// A launch handles `samples` samples, from `first` on. Inputs and outputs are indexed by first + s,
// and scratch arrays by s. An absent array is null. Of `offset` and `profiles`, one is absent.
// Given profiles, `powers` holds e without their factor, which their own partial needs. A step
// such as `offset_sample` is zero along an axis that the array does not have.
//
// A thread adds up its own short run of terms in `real`. All further sums are in float64.

// The host defines NOISE. Without a dispersion the counts are Poisson if there is an exposure, or
// else multinomial.
enum { NO_DISPERSION, KNOWN_GAMMAS, OWN_GAMMAS };
enum { FACTORIALS, GAMMAS, SATURATED, READS, POSITIVE, KEPT, TERMS };  // as in layout.py

// As in gpu.py, which gives the reasons.
#define BLOCK 32
#define MOST_RANK 16
#define MOST_SPAN 2048

#define SINGLE (sizeof(real) == 4)
#define NOT_A_NUMBER ((real)INF - (real)INF)
// Inside these bounds nothing overflows, or loses digits to underflow.
#define LARGEST ((real)(SINGLE ? 1e12 : 1e30))
#define WIDEST_TOTAL ((real)(SINGLE ? 1e12 : 1e90))
#define LEAST_SHARE ((real)(SINGLE ? 1e-6 : 1e-30))  // of w, in the kept cells
#define LEAST_MIXTURE ((real)(SINGLE ? 1e-13 : 1e-120))

#define READ_COUNT(type, counts, kind, at)                    \
    ((kind) == 0   ? (type)((GLOBAL const double*)counts)[at] \
     : (kind) == 1 ? (type)((GLOBAL const float*)counts)[at]  \
     : (kind) == 2 ? (type)((GLOBAL const i64*)counts)[at]    \
                   : (type)((GLOBAL const int*)counts)[at])

FUNCTION bool is_kept(GLOBAL const void* mask, i64 at) {
    return !mask || ((GLOBAL const unsigned char*)mask)[at];
}

// A group of a matrix product takes one source, one block of samples and one tile of genes. The
// sources of a tile run side by side, so that what they all read is still in the cache.
typedef struct {
    int source, tile, rows, length;
    i64 block, begin, start;  // `begin` is its first sample, and `start` its first gene
} Task;

FUNCTION Task task_of_group(i64 samples, int sources, i64 genes, int span, int tiles) {
    const int group = (int)GROUP_INDEX;  // a 64-bit division is a slow call
    Task task;
    task.source = group % sources;
    task.tile = group / sources % tiles;
    task.block = group / sources / tiles;
    task.begin = task.block * BLOCK;
    task.start = (i64)task.tile * span;
    task.rows = (int)smaller(BLOCK, samples - task.begin);
    task.length = (int)smaller(span, genes - task.start);
    return task;
}

// Copy this thread's share of one gene's column of the basis to shared memory, padded with zeros.
// The group has a strip of `width` genes.
FUNCTION void load_strip(IN_SHARED real* column, int pitch, GLOBAL const real* basis, i64 genes,
                         int rank, int width) {
    const int turns = GROUP / width, turn = THREAD / width;
    basis += turn * genes;
#pragma unroll
    for (int n = 0; n < MOST_RANK / turns; n++, basis += turns * genes)
        column[(n * turns + turn) * pitch] = n * turns + turn < rank ? *basis : 0;
}

// A team is a warp's worth of threads. In the kernels that add up tiles, each team has one sum.
#define LANES 32
#define LANE (THREAD % LANES)
#define TEAM (THREAD / LANES)
#define TEAM_INDEX (GROUP_INDEX * (GROUP / LANES) + TEAM)

// The sum of a row of `parts`, or 0 beyond its `rows`. Every thread must make the call, and only
// lane 0 gets the sum.
FUNCTION double over_tiles(IN_SHARED double* scratch, GLOBAL const double* parts, i64 row, i64 rows,
                           int tiles) {
    const int count = parts && row < rows ? tiles : 0;
    double total = 0;
    for (int tile = LANE; tile < count; tile += LANES) total += parts[row * tiles + tile];
    scratch[THREAD] = total;
    SYNC();
    if (LANE == 0)
        for (int lane = 1; lane < LANES && lane < count; lane++) total += scratch[THREAD + lane];
    SYNC();
    return total;
}
