// Is any value NaN or Inf? By bits alone, so one kernel serves every type of a width.

template <class Word>
struct Finder {
    static constexpr u32 EACH_BYTE = 0x01010101;
    u32 mask, lowest;  // repeated through 32 bits; for float64, those of the upper half
    u32 only_nan;      // in each byte, for a type with no mask
    u32 seen;

    // Adding a mask's lowest bit carries into the sign bit only if all of the mask is set.
    DEVICE void word(u32 bits) {
        if (sizeof(Word) > 1 || mask) {
            seen |= (bits & mask) + lowest;
        } else {
            bits ^= only_nan;
            seen |= (bits - EACH_BYTE) & ~bits;  // The top bit of some byte, if one is zero.
        }
    }

    DEVICE void vector(const Job &, Vector loaded, i64) {
        word(loaded.y), word(loaded.w);
        if (sizeof(Word) < 8) word(loaded.x), word(loaded.z);
    }

    // Zero bits are finite in every type, so the rest of the word does no harm.
    DEVICE void element(Place place) {
        u64 bits = *global<Word>(place.source);
        word((u32)(sizeof(Word) == 8 ? bits >> 32 : bits));
    }

    DEVICE void finish(const Job &) {}
};

template <class Word>
DEVICE void find(i64 *table, const Launch *launch) {
    constexpr u32 REPEAT = sizeof(Word) == 1 ? 0x01010101 : sizeof(Word) == 2 ? 0x00010001 : 1;
    constexpr u32 SIGNS = REPEAT << (sizeof(Word) < 4 ? 8 * sizeof(Word) - 1 : 31);
    u32 mask = (u32)(sizeof(Word) == 8 ? launch->mask >> 32 : launch->mask);
    Finder<Word> finder = {mask * REPEAT, (mask & (0 - mask)) * REPEAT, (u32)launch->only_nan * REPEAT, 0};
    for_each_tile<Word>(table, launch, finder);
    raise_flag(table, (finder.seen & SIGNS) != 0);
}

KERNEL(find_1, find<u8>)
KERNEL(find_2, find<u16>)
KERNEL(find_4, find<u32>)
KERNEL(find_8, find<u64>)
