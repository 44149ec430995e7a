/* The survey loops of one float type. The includer defines TYPE, its width in BITS, the
 * bits of INF, and the vector in which to SUM. */

#define SIGNED PASTE(PASTE(i, BITS), v)
#define UNSIGNED PASTE(PASTE(u, BITS), v)
#define LANE PASTE(PASTE(int, BITS), _t)
#define MAGNITUDE PASTE(PASTE(INT, BITS), _MAX)
#define SIGN PASTE(PASTE(INT, BITS), _MIN)

INLINE void PASTE(body_, TYPE)(const char *data, int64_t gap, int64_t span, const bool careful,
                               double weight, ng_survey *out) {
    const SIGNED none = {0}, lowest = none + (LANE)SIGN, highest = none + (LANE)MAGNITUDE;
    SIGNED signed_max = lowest, signed_min = highest;
    UNSIGNED unsigned_max = {0};
    SIGNED zero = none, nan = none, pos_inf = none, neg_inf = none;
    SUM sums[NG_STREAMS] = {{0}};

    EACH_VECTOR(data, gap, span) {
        SIGNED bits = (SIGNED)load(data + at), size = bits & highest;
        SIGNED for_max = bits, for_min = bits;
        const char *to_sum = data + at;
        zero -= size == 0;
        if (careful) {
            SIGNED bad = size >= (LANE)INF;
            nan -= size > (LANE)INF;
            pos_inf -= bits == (LANE)INF;
            neg_inf -= bits == (LANE)(SIGN | INF);
            bits &= ~bad;
            for_max = bits | (bad & lowest);
            for_min = bits | (bad & highest);
            to_sum = (const char *)&bits;
        }
        signed_max = PASTE(max_i, BITS)(signed_max, for_max);
        signed_min = PASTE(min_i, BITS)(signed_min, for_min);
        unsigned_max = PASTE(max_u, BITS)(unsigned_max, (UNSIGNED)bits);
        sums[stream] += PASTE(fold_, TYPE)(to_sum, weight);
    }

    ng_survey found = {.signed_max = INT64_MIN, .signed_min = INT64_MAX};
    for (int lane = 0; lane < LANES(zero); lane++) {
        if (signed_max[lane] > found.signed_max) found.signed_max = signed_max[lane];
        if (signed_min[lane] < found.signed_min) found.signed_min = signed_min[lane];
        if (unsigned_max[lane] > found.unsigned_max) found.unsigned_max = unsigned_max[lane];
        found.zero += zero[lane];
        found.nan += nan[lane];
        found.pos_inf += pos_inf[lane];
        found.neg_inf += neg_inf[lane];
    }
    SUM sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for (int lane = 0; lane < LANES(sum); lane++) found.sum += sum[lane];
    *out = found;
}

static TARGET void PASTE(survey_, TYPE)(const char *data, int64_t gap, int64_t span, ng_survey *out) {
    PASTE(body_, TYPE)(data, gap, span, false, 1.0, out);
}

static TARGET void PASTE(carefully_, TYPE)(const char *data, int64_t gap, int64_t span,
                                           double weight, ng_survey *out) {
    PASTE(body_, TYPE)(data, gap, span, true, weight, out);
}

static TARGET uint64_t PASTE(peak_, TYPE)(const char *data, int64_t gap, int64_t span) {
    SIGNED peaks[NG_STREAMS] = {{0}};
    EACH_VECTOR(data, gap, span)
        peaks[stream] = PASTE(max_i, BITS)(peaks[stream], (SIGNED)load(data + at) & (LANE)MAGNITUDE);
    SIGNED all = PASTE(max_i, BITS)(PASTE(max_i, BITS)(peaks[0], peaks[1]), PASTE(max_i, BITS)(peaks[2], peaks[3]));
    LANE peak = 0;
    for (int lane = 0; lane < LANES(all); lane++) peak = all[lane] > peak ? all[lane] : peak;
    return (uint64_t)peak;
}

#undef SIGNED
#undef UNSIGNED
#undef LANE
#undef MAGNITUDE
#undef SIGN
#undef TYPE
#undef BITS
#undef INF
#undef SUM
