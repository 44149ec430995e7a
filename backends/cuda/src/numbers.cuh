// The element types: how each is widened, rounded and classified.
// No CUDA header is included, so NVRTC needs no toolkit to compile this.

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned int u32;
typedef unsigned short u16;
typedef unsigned char u8;

#define DEVICE __device__ __forceinline__

// CuPy always compiles with -ftz=true, which flushes float32 subnormals in arithmetic, compares
// and conversions. Every float32 operation is therefore spelt out here, in its exact form.
#ifdef __CUDA_ARCH__
#define PTX_FLOATS(name, instruction)                                    \
    DEVICE float name(float a, float b) {                                \
        float result;                                                    \
        asm(instruction " %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b)); \
        return result;                                                   \
    }
#define PTX_CONVERT(name, To, to, From, from, instruction)        \
    DEVICE To name(From value) {                                  \
        To result;                                                \
        asm(instruction " %0, %1;" : to(result) : from(value));   \
        return result;                                            \
    }
PTX_FLOATS(times, "mul.rn.f32")
PTX_FLOATS(plus, "add.rn.f32")
PTX_FLOATS(lesser, "min.f32")
PTX_FLOATS(greater, "max.f32")
PTX_CONVERT(to_double, double, "=d", float, "f", "cvt.f64.f32")
PTX_CONVERT(to_float, float, "=f", double, "d", "cvt.rn.f32.f64")
PTX_CONVERT(from_half, float, "=f", u16, "h", "cvt.f32.f16")
PTX_CONVERT(to_half, u16, "=h", float, "f", "cvt.rn.f16.f32")
#endif

DEVICE double times(double a, double b) { return __dmul_rn(a, b); }
DEVICE double lesser(double a, double b) { return a < b ? a : b; }
DEVICE double greater(double a, double b) { return a > b ? a : b; }
DEVICE double to_double(double value) { return value; }

DEVICE u64 bits_of(double value) { return (u64)__double_as_longlong(value); }
DEVICE double double_of(u64 bits) { return __longlong_as_double((i64)bits); }

constexpr u32 F32_INF = 0x7F800000, F32_QUIET = 0x7FC00000;
constexpr u64 F64_SIGN = 1ull << 63, F64_INF = 0x7FF0000000000000, F64_QUIET = 0x7FF8000000000000;
constexpr double HUGE_UNIT = 0x1p600, TINY_UNIT = 0x1p-600;

// What a one-byte type means. The host works it out, so that each such type needs no code.
struct ByteTable {
    const i64 *values;  // the float32 bits of each pattern
    const i64 *steps;   // ascending: the lowest float32 bits that round to a pattern << 8 | it
    i64 step_count;
};

// Each float type gives `widen` and `narrow`, to and from its master precision. A GPU makes
// every NaN the same, so `quiet` and `quiet_f32` keep a NaN's sign and payload as a CPU does.
template <class Word, Word INF>
struct Ieee {
    typedef Word Bits;
    static constexpr Word MAGNITUDE = (Word)((Word)~(Word)0 >> 1);
    static constexpr Word QUIET = (Word)(INF | INF >> 1);
    static DEVICE bool is_bad(Bits bits, ByteTable) { return (bits & INF) == INF; }
    static DEVICE bool is_nan(Bits bits, ByteTable) { return (Bits)(bits & MAGNITUDE) > INF; }
    static DEVICE Bits quiet(Bits bits, ByteTable) { return bits | QUIET; }
};

struct F16 : Ieee<u16, 0x7C00> {
    typedef float Wide;
    static DEVICE float widen(u16 bits, ByteTable) { return from_half(bits); }
    static DEVICE u16 narrow(float value, ByteTable) { return to_half(value); }
    static DEVICE u32 quiet_f32(u32 bits, ByteTable) {
        return (bits & 0x8000) << 16 | F32_QUIET | (bits & 0x3FF) << 13;
    }
};

struct BF16 : Ieee<u16, 0x7F80> {
    typedef float Wide;
    static DEVICE float widen(u32 bits, ByteTable) { return __uint_as_float(bits << 16); }
    static DEVICE u16 narrow(float value, ByteTable) {  // To nearest even. Wrong for a NaN.
        u32 bits = __float_as_uint(value);
        return (u16)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
    }
    static DEVICE u32 quiet_f32(u32 bits, ByteTable) { return bits << 16 | F32_QUIET; }
};

struct F32 : Ieee<u32, F32_INF> {
    typedef float Wide;
    static DEVICE float widen(u32 bits, ByteTable) { return __uint_as_float(bits); }
    static DEVICE u32 narrow(float value, ByteTable) { return __float_as_uint(value); }
    static DEVICE u32 narrow(double value, ByteTable) { return __float_as_uint(to_float(value)); }
    static DEVICE u32 quiet_f32(u32 bits, ByteTable) { return bits | F32_QUIET; }
};

struct F64 : Ieee<u64, F64_INF> {
    typedef double Wide;
    static DEVICE double widen(u64 bits, ByteTable) { return double_of(bits); }
    static DEVICE u64 narrow(double value, ByteTable) { return bits_of(value); }
    static DEVICE u32 quiet_f32(u64 bits, ByteTable) {
        return (u32)(bits >> 32 & 0x80000000) | F32_QUIET | (u32)(bits >> 29 & 0x7FFFFF);
    }
};

struct Byte {
    typedef u8 Bits;
    typedef float Wide;
    static DEVICE u32 as_f32(u8 bits, ByteTable table) { return (u32)table.values[bits]; }
    static DEVICE float widen(u8 bits, ByteTable t) { return __uint_as_float(as_f32(bits, t)); }
    static DEVICE bool is_bad(u8 bits, ByteTable t) { return F32::is_bad(as_f32(bits, t), t); }
    static DEVICE bool is_nan(u8 bits, ByteTable t) { return F32::is_nan(as_f32(bits, t), t); }
    static DEVICE u32 quiet_f32(u8 bits, ByteTable t) { return as_f32(bits, t) | F32_QUIET; }
    static DEVICE u8 quiet(u8 bits, ByteTable t) { return round_bits(quiet_f32(bits, t), t); }
    static DEVICE u8 narrow(float value, ByteTable t) { return round_bits(__float_as_uint(value), t); }
    // Inlined into an unrolled loop, this would take seconds to compile.
    static __device__ __noinline__ u8 round_bits(u32 bits, ByteTable table) {
        i64 low = 0, high = table.step_count;
        while (high - low > 1) {
            i64 middle = (low + high) / 2;
            if (table.steps[middle] >> 8 <= (i64)bits) low = middle;
            else high = middle;
        }
        return (u8)table.steps[low];
    }
};

// These are only ever read by stats.
template <class Word>
struct Integer {
    typedef Word Bits;
    static DEVICE double widen(Word value, ByteTable) { return (double)value; }
};

template <class Part>
struct Complex {
    struct Bits {
        typename Part::Bits real, imaginary;
    };
    // The magnitude, step for step as the CPU has it. Finite stays finite, non-zero non-zero.
    static DEVICE double widen(Bits bits, ByteTable table) {
        if (Part::is_nan(bits.real, table) || Part::is_nan(bits.imaginary, table))
            return double_of(F64_QUIET);
        if (Part::is_bad(bits.real, table) || Part::is_bad(bits.imaginary, table))
            return double_of(F64_INF);
        double real = to_double(Part::widen(bits.real, table));
        double imaginary = to_double(Part::widen(bits.imaginary, table));
        double square = sum_of_squares(real, imaginary);
        if (square >= 0x1p-900 && bits_of(square) < F64_INF) return sqrt(square);
        double unit = square > 1 ? HUGE_UNIT : TINY_UNIT, inverse = square > 1 ? TINY_UNIT : HUGE_UNIT;
        square = sum_of_squares(times(real, inverse), times(imaginary, inverse));
        return lesser(times(sqrt(square), unit), double_of(F64_INF - 1));
    }
    static DEVICE double sum_of_squares(double a, double b) { return times(a, a) + times(b, b); }
};
