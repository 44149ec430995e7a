// Multiplies by 1/scale in master precision, rounds once, and flags a non-finite result.

// In the order of SCALE_TYPES in plan.py. `scale` is the value's bits, or else its address.
DEVICE double scale_of(const Launch *launch) {
    const void *at = (const void *)launch->scale;
    switch (launch->scale_type) {
        case 0: return double_of(launch->scale);
        case 1: return to_double(F16::widen(*(const u16 *)at, ByteTable{}));
        case 2: return to_double(BF16::widen(*(const u16 *)at, ByteTable{}));
        case 3: return to_double(*(const float *)at);
        case 4: return *(const double *)at;
        case 5: return (double)*(const int *)at;
        default: return (double)*(const i64 *)at;
    }
}

// Each says whether the factor is positive and finite in its own precision.
DEVICE bool set_factor(double &factor, double value) {
    factor = value;
    return bits_of(value) - 1 < F64_INF - 1;
}
DEVICE bool set_factor(float &factor, double value) {
    factor = to_float(value);
    return __float_as_uint(factor) - 1 < F32_INF - 1;
}

template <class From, class To>
struct Scaler {
    typedef typename From::Bits In;
    typedef typename To::Bits Out;
    ByteTable bytes;
    typename From::Wide factor;
    bool found;

    DEVICE Out scale(In bits) {
        Out result = To::narrow(times(From::widen(bits, bytes), factor), bytes);
        if (From::is_nan(bits, bytes)) {
            if constexpr (Same<From, To>::value) result = From::quiet(bits, bytes);
            else result = From::quiet_f32(bits, bytes);
        }
        found |= To::is_bad(result, bytes);
        return result;
    }

    DEVICE void vector(const Job &job, Vector loaded, i64 position) {
        constexpr int COUNT = sizeof(Vector) / sizeof(In), STORES = COUNT * sizeof(Out) / sizeof(Vector);
        In elements[COUNT];
        Out results[COUNT];
        memcpy(elements, &loaded, sizeof loaded);
#pragma unroll
        for (int i = 0; i < COUNT; i++) results[i] = scale(elements[i]);
        i64 target = job.target + position * sizeof(Out);
        if constexpr (STORES == 0) {  // From float64 to float32, half a vector.
            *global<u64>(target) = results[0] | (u64)results[1] << 32;
        } else {
            Vector stored[STORES];
            memcpy(stored, results, sizeof results);
#pragma unroll
            for (int i = 0; i < STORES; i++) global<Vector>(target)[i] = stored[i];
        }
    }

    DEVICE void element(Place place) { *global<Out>(place.target) = scale(*global<In>(place.source)); }
    DEVICE void finish(const Job &) {}
};

template <class From, class To>
DEVICE void unscale(i64 *table, const Launch *launch) {
    Scaler<From, To> scaler = {byte_table(table, launch)};
    // A scale on the device was never validated. A bad one raises the flag and scales nothing.
    scaler.found = !set_factor(scaler.factor, 1 / scale_of(launch));
    if (scaler.found) set_factor(scaler.factor, 1);
    for_each_tile<typename From::Bits>(table, launch, scaler);
    raise_flag(table, scaler.found);
}

KERNEL(unscale_float16, unscale<F16, F16>)
KERNEL(unscale_bfloat16, unscale<BF16, BF16>)
KERNEL(unscale_float32, unscale<F32, F32>)
KERNEL(unscale_float64, unscale<F64, F64>)
KERNEL(unscale_byte, unscale<Byte, Byte>)
KERNEL(master_float16, unscale<F16, F32>)
KERNEL(master_bfloat16, unscale<BF16, F32>)
KERNEL(master_float64, unscale<F64, F32>)
KERNEL(master_byte, unscale<Byte, F32>)
