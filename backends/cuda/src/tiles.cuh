// Shares any number of strided tensors among the blocks of one launch.
// plan.py writes the table of 64-bit words that these structs describe.

constexpr int THREADS = 256, WARP = 32, LOADS = 4;
constexpr int TILE_BYTES = THREADS * LOADS * 16;
constexpr u32 WHOLE_WARP = 0xFFFFFFFF;

// Strides are in bytes. `rank` is the stride of the element's position in row-major order.
struct Axis {
    i64 extent, source, target, rank;
};

struct Job {
    i64 source, target, count;
    i64 lead;  // if dense, how many elements the first one lies past a 16-byte edge; or -1
    i64 first_tile, end_tile;
    i64 result;  // this and `axes` are offsets in the table
    i64 first_rank, ndim, axes;
};

// Its jobs follow it.
struct Launch {
    i64 job_count, tiles;
    i64 mask, only_nan;
    i64 values, steps, step_count;
    i64 scale, scale_type;
};

// What one instruction loads or stores. Elements are copied in and out, which costs nothing.
struct alignas(16) Vector {
    u32 x, y, z, w;
};

// Addresses come from the table as numbers, so the compiler must be told where they point.
template <class T>
DEVICE T *global(i64 address) {
    return (T *)__cvta_global_to_generic((u64)address);
}

struct Place {
    i64 source, target, rank;
};

// Of the element at `position` in memory order.
DEVICE Place place_of(const i64 *table, const Job &job, i64 position) {
    const Axis *axes = (const Axis *)(table + job.axes);
    Place place = {job.source, job.target, job.first_rank};
#pragma unroll 1
    for (int axis = (int)job.ndim - 1; axis >= 0; axis--) {
        i64 index = position;
        if (axis) {
            position /= axes[axis].extent;
            index -= position * axes[axis].extent;
        }
        place.source += index * axes[axis].source;
        place.target += index * axes[axis].target;
        place.rank += index * axes[axis].rank;
    }
    return place;
}

// Gives each block one run of tiles. `work` gets whole dense tiles as 16-byte vectors, all else
// one element at a time, and a call to `finish`, on every thread, as the block leaves each job.
template <class Element, class Work>
DEVICE void for_each_tile(const i64 *table, const Launch *launch, Work &work) {
    constexpr int COUNT = 16 / sizeof(Element), PER_TILE = TILE_BYTES / sizeof(Element);
    const Job *jobs = (const Job *)(launch + 1);
    i64 tile = launch->tiles * blockIdx.x / gridDim.x;
    const i64 last = launch->tiles * (blockIdx.x + 1) / gridDim.x;

    i64 number = 0;
    for (i64 high = launch->job_count; high - number > 1;) {
        i64 middle = (number + high) / 2;
        if (jobs[middle].first_tile <= tile) number = middle;
        else high = middle;
    }
    for (; tile < last; number++) {
        const Job job = jobs[number];
        for (; tile < last && tile < job.end_tile; tile++) {
            i64 start = (tile - job.first_tile) * PER_TILE - (job.lead > 0 ? job.lead : 0);
            if (job.lead >= 0 && start >= 0 && start + PER_TILE <= job.count) {
                const Vector *vectors = global<Vector>(job.source + start * sizeof(Element));
                Vector loaded[LOADS];  // All are asked for before any is used.
#pragma unroll
                for (int i = 0; i < LOADS; i++) loaded[i] = vectors[i * THREADS + threadIdx.x];
#pragma unroll
                for (int i = 0; i < LOADS; i++)
                    work.vector(job, loaded[i], start + (i * THREADS + threadIdx.x) * COUNT);
                continue;
            }
            i64 end = start + PER_TILE < job.count ? start + PER_TILE : job.count;
#pragma unroll 1
            for (i64 position = (start > 0 ? start : 0) + threadIdx.x; position < end; position += THREADS)
                work.element(place_of(table, job, position));
        }
        work.finish(job);
    }
}

DEVICE ByteTable byte_table(const i64 *table, const Launch *launch) {
    return {table + launch->values, table + launch->steps, launch->step_count};
}

// The table's first word is the flag of find and unscale.
DEVICE void raise_flag(i64 *table, bool found) {
    if (__any_sync(WHOLE_WARP, found) && threadIdx.x % WARP == 0) atomicOr((u64 *)table, 1ull);
}

template <class A, class B>
struct Same {
    static constexpr bool value = false;
};
template <class A>
struct Same<A, A> {
    static constexpr bool value = true;
};

#define KERNEL(name, ...)                                                               \
    extern "C" __global__ void __launch_bounds__(THREADS) name(i64 *table, i64 launch) { \
        __VA_ARGS__(table, (const Launch *)(table + launch));                           \
    }
