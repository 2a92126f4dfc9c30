// The dialect that every kernel is written in: what CUDA C and OpenCL C share, plus these names.
// The host defines `real` and GROUP, the number of threads in every group.
#ifdef __OPENCL_VERSION__
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
typedef long i64;
#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP, 1, 1))) void
#define FUNCTION static inline __attribute__((always_inline))
#define GLOBAL __global
#define SHARED __local
#define IN_SHARED __local
#define SYNC() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define THREAD ((int)get_local_id(0))
#define GROUP_INDEX ((i64)get_group_id(0))
#define GROUP_COUNT ((i64)get_num_groups(0))
#define INF ((double)INFINITY)

FUNCTION void add_atomically(GLOBAL double* total, double term) {
    i64 expected, found = 0;
    do {
        expected = found;
        found = atom_cmpxchg((GLOBAL i64*)total, expected, as_long(as_double(expected) + term));
    } while (found != expected);
}
#else
typedef long long i64;
#define KERNEL extern "C" __global__ void __launch_bounds__(GROUP, RESIDENT_GROUPS)
#define FUNCTION __device__ __forceinline__
#define GLOBAL
#define SHARED __shared__
#define IN_SHARED
#define SYNC() __syncthreads()
#define THREAD ((int)threadIdx.x)
#define GROUP_INDEX ((i64)blockIdx.x)
#define GROUP_COUNT ((i64)gridDim.x)
#define INF __longlong_as_double(0x7ff0000000000000LL)

FUNCTION void add_atomically(double* total, double term) { atomicAdd(total, term); }
#endif

// A loop or branch that holds a SYNC() must end with one, and nothing may jump over one. Otherwise
// PoCL's compiler lets thread 0 decide the last test in it for all threads, which overruns arrays.

// Compute in `real`, since most cards are up to 64 times slower in float64. That is for long sums
// alone. A literal such as 0.5 is a double, and makes its whole expression one.

// How many groups a CUDA multiprocessor must have registers for. Left to choose, the assembler
// spills registers to fit more.
#define RESIDENT_GROUPS 1

// Neighbouring threads take neighbouring indices, and any number of groups covers them all.
#define FOR_EACH(i, count) \
    for (i64 i = GROUP_INDEX * GROUP + THREAD; i < (count); i += GROUP_COUNT * GROUP)

FUNCTION i64 smaller(i64 a, i64 b) { return a < b ? a : b; }
FUNCTION i64 larger(i64 a, i64 b) { return a > b ? a : b; }

// Reductions over a group, in a fixed order. Every thread must make the call, with a
// `SHARED double scratch[SCRATCH]` that the next reduction may reuse at once.
#define FAN 16
#define SCRATCH (GROUP + FAN)

// Only thread 0 gets the sum.
FUNCTION double group_sum(IN_SHARED double* scratch, double value) {
    double total = 0;
    scratch[THREAD] = value;
    SYNC();
    if (THREAD < FAN) {
        for (int i = THREAD; i < GROUP; i += FAN) total += scratch[i];
        scratch[GROUP + THREAD] = total;
    }
    SYNC();
    if (THREAD == 0)
        for (int i = 1; i < FAN; i++) total += scratch[GROUP + i];
    return total;
}

// Every thread gets the sum.
FUNCTION double group_total(IN_SHARED double* scratch, double value) {
    double total = 0;
    group_sum(scratch, value);
    for (int i = 0; i < FAN; i++) total += scratch[GROUP + i];
    return total;
}

// Every thread gets the maximum, which ignores NaN.
FUNCTION double group_max(IN_SHARED double* scratch, double value) {
    scratch[THREAD] = value;
    SYNC();
    if (THREAD < FAN) {
        for (int i = THREAD; i < GROUP; i += FAN) value = fmax(value, scratch[i]);
        scratch[GROUP + THREAD] = value;
    }
    SYNC();
    for (int i = 0; i < FAN; i++) value = fmax(value, scratch[GROUP + i]);
    return value;
}
