// Built once for each source type, with FLOAT32, FLOAT16 or BFLOAT16 defined.
// Each work-item takes one run of elements. `start` counts elements from the buffer's beginning.
#pragma OPENCL EXTENSION cl_khr_fp64 : enable

#if defined(FLOAT32)
typedef float stored;
float load(__global const stored *data, long at) { return data[at]; }
void store(float value, __global stored *data, long at) { data[at] = value; }
#elif defined(FLOAT16)
typedef half stored;
float load(__global const stored *data, long at) { return vload_half(at, data); }
void store(float value, __global stored *data, long at) { vstore_half_rte(value, at, data); }
#else
typedef ushort stored;
float load(__global const stored *data, long at) { return as_float((uint)data[at] << 16); }
void store(float value, __global stored *data, long at) {
    uint bits = as_uint(value);
    data[at] = isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}
#endif

#define EACH_OF_MINE(i, count)                                          \
    for (long i = count * (long)get_global_id(0) / get_global_size(0),  \
              end = count * (long)(get_global_id(0) + 1) / get_global_size(0); i < end; i++)

__kernel void find(__global const stored *data, long start, long count, __global int *flag) {
    int found = 0;
    EACH_OF_MINE(i, count) found |= !isfinite(load(data, start + i));
    if (found) atomic_or(flag, 1);
}

// One row for each work-item, which the host adds up.
__kernel void stats(__global const stored *data, long start, long count, __global double *rows) {
    long nans = 0, pos_inf = 0, neg_inf = 0, zeros = 0, first_bad = count;
    double low = INFINITY, high = -INFINITY, sum = 0;
    EACH_OF_MINE(i, count) {
        double value = load(data, start + i);
        if (isfinite(value)) {
            zeros += value == 0;
            low = fmin(low, value), high = fmax(high, value), sum += value;
        } else {
            nans += value != value, pos_inf += value > 0, neg_inf += value < 0;
            first_bad = min(first_bad, i);
        }
    }
    // Not vstore8: PoCL passes a double8 wrongly on a CPU with AVX-512 that it does not know.
    double row[8] = {nans, pos_inf, neg_inf, zeros, sum, low, -high, first_bad};
    for (int n = 0; n < 8; n++) rows[8 * get_global_id(0) + n] = row[n];
}

__kernel void unscale(__global const stored *data, long start, long count, __global int *flag,
                      __global stored *out, long out_start, float factor) {
    int found = 0;
    EACH_OF_MINE(i, count) {
        store(load(data, start + i) * factor, out, out_start + i);
        found |= !isfinite(load(out, out_start + i));  // As rounded: it may have overflowed.
    }
    if (found) atomic_or(flag, 1);
}

__kernel void master(__global const stored *data, long start, long count, __global int *flag,
                     __global float *out, long out_start, float factor) {
    int found = 0;
    EACH_OF_MINE(i, count) {
        float value = load(data, start + i) * factor;
        out[out_start + i] = value;
        found |= !isfinite(value);
    }
    if (found) atomic_or(flag, 1);
}
