// Counts, extremes, sum and the first bad position, in one pass.

// Zero bits mean that nothing has been seen, and each field only adds up or only rises, so
// threads, warps and blocks are all merged in the same way.
struct Tally {
    u64 counts[4];   // NaN, +Inf, -Inf, zero
    u64 highest[3];  // the key of the maximum, and the complements of the minimum's and first_bad
    double sums[2];  // the total is sums[0] + sums[1] * 2**64, which cannot overflow
};

// Orders as the value does.
DEVICE u64 key_of(double value) {
    u64 bits = bits_of(value);
    return bits & F64_SIGN ? ~bits : bits | F64_SIGN;
}

DEVICE void raise_to(u64 &highest, u64 value) { highest = value > highest ? value : highest; }

DEVICE void merge_warp(Tally &tally) {
#pragma unroll 1
    for (int distance = WARP / 2; distance; distance /= 2) {
        for (u64 &count : tally.counts) count += __shfl_xor_sync(WHOLE_WARP, count, distance);
        for (u64 &key : tally.highest) raise_to(key, __shfl_xor_sync(WHOLE_WARP, key, distance));
        for (double &sum : tally.sums) sum += __shfl_xor_sync(WHOLE_WARP, sum, distance);
    }
}

DEVICE void merge_block(Tally tally, Tally *result) {
    __shared__ Tally of_warps[THREADS / WARP];
    merge_warp(tally);
    if (threadIdx.x % WARP == 0) of_warps[threadIdx.x / WARP] = tally;
    __syncthreads();
    if (threadIdx.x < WARP) {
        tally = threadIdx.x < THREADS / WARP ? of_warps[threadIdx.x] : Tally{};
        merge_warp(tally);
    }
    if (threadIdx.x == 0) {
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (tally.counts[i]) atomicAdd(&result->counts[i], tally.counts[i]);
#pragma unroll
        for (int i = 0; i < 3; i++) atomicMax(&result->highest[i], tally.highest[i]);
#pragma unroll
        for (int i = 0; i < 2; i++) atomicAdd(&result->sums[i], tally.sums[i]);
    }
    __syncthreads();  // The next job writes `of_warps` again.
}

template <class Type>
struct Counter {
    typedef typename Type::Bits Bits;
    static constexpr int COUNT = sizeof(Vector) / sizeof(Bits);
    static constexpr bool IS_HALF = Same<Type, F16>::value || Same<Type, BF16>::value;
    static constexpr bool IS_QUICK = IS_HALF || Same<Type, F32>::value;

    i64 *table;
    ByteTable bytes;
    Tally tally;
    float low, high;  // of the vectors that took the quick way

    DEVICE void reset() {
        tally = Tally{};
        low = __uint_as_float(F32_INF);
        high = __uint_as_float(F32_INF | 0x80000000);
    }

    // Returns whether the value is NaN or Inf.
    DEVICE bool count(Bits element) {
        double value = to_double(Type::widen(element, bytes));
        u64 bits = bits_of(value), size = bits & ~F64_SIGN;
        if (size >= F64_INF) {
            tally.counts[0] += size > F64_INF;
            tally.counts[1] += bits == F64_INF;
            tally.counts[2] += bits == (F64_INF | F64_SIGN);
            return true;
        }
        tally.counts[3] += size == 0;
        raise_to(tally.highest[0], key_of(value));
        raise_to(tally.highest[1], ~key_of(value));
        if (size < bits_of(0x1p900)) tally.sums[0] += value;
        else tally.sums[1] += times(value, 0x1p-64);
        return false;
    }

    DEVICE void element(Place place) {
        if (count(*global<Bits>(place.source))) raise_to(tally.highest[2], ~(u64)place.rank);
    }

    // Takes every value to be finite, and gives up if the sum shows that one was not. Narrow
    // types are added in float32 within a vector, because most GPUs are slow at float64.
    DEVICE bool count_quickly(Vector loaded) {
        Bits elements[COUNT];
        memcpy(elements, &loaded, sizeof loaded);
        float least = low, most = high, narrow_sum = 0;
        double sum = 0;
        u32 zeros = 0;
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            float value = Type::widen(elements[i], bytes);
            least = lesser(least, value);
            most = greater(most, value);
            zeros += __float_as_uint(value) << 1 == 0;
            if (IS_HALF) narrow_sum = plus(narrow_sum, value);
            else sum += to_double(value);
        }
        if (IS_HALF) sum = to_double(narrow_sum);
        if (F64::is_bad(bits_of(sum), bytes)) return false;
        low = least, high = most;
        tally.counts[3] += zeros;
        tally.sums[0] += sum;
        return true;
    }

    DEVICE void vector(const Job &job, Vector loaded, i64 position) {
        if constexpr (IS_QUICK) {
            if (count_quickly(loaded)) return;
        }
        // Shifted, not indexed: an index would need memory, or a loop unrolled at great length.
        u64 halves[2];
        memcpy(halves, &loaded, sizeof loaded);
#pragma unroll 1
        for (int i = 0; i < COUNT; i++) {
            Bits element;
            memcpy(&element, halves, sizeof element);
            if (count(element)) raise_to(tally.highest[2], ~(u64)place_of(table, job, position + i).rank);
            if constexpr (sizeof(Bits) < 8) {
                halves[0] = halves[0] >> 8 * sizeof(Bits) | halves[1] << (64 - 8 * sizeof(Bits));
                halves[1] >>= 8 * sizeof(Bits);
            } else {
                halves[0] = halves[1];
            }
        }
    }

    DEVICE void finish(const Job &job) {
        if (__float_as_uint(low) != F32_INF) {
            raise_to(tally.highest[0], key_of(to_double(high)));
            raise_to(tally.highest[1], ~key_of(to_double(low)));
        }
        merge_block(tally, (Tally *)(table + job.result));
        reset();
    }
};

template <class Type>
DEVICE void stats(i64 *table, const Launch *launch) {
    Counter<Type> counter = {table, byte_table(table, launch)};
    counter.reset();
    for_each_tile<typename Type::Bits>(table, launch, counter);
}

KERNEL(stats_float16, stats<F16>)
KERNEL(stats_bfloat16, stats<BF16>)
KERNEL(stats_float32, stats<F32>)
KERNEL(stats_float64, stats<F64>)
KERNEL(stats_byte, stats<Byte>)
KERNEL(stats_int16, stats<Integer<short>>)
KERNEL(stats_uint16, stats<Integer<u16>>)
KERNEL(stats_int32, stats<Integer<int>>)
KERNEL(stats_uint32, stats<Integer<u32>>)
KERNEL(stats_int64, stats<Integer<i64>>)
KERNEL(stats_uint64, stats<Integer<u64>>)
KERNEL(stats_complex_float16, stats<Complex<F16>>)
KERNEL(stats_complex_bfloat16, stats<Complex<BF16>>)
KERNEL(stats_complex_float32, stats<Complex<F32>>)
KERNEL(stats_complex_float64, stats<Complex<F64>>)
