/* Which instruction sets this processor runs. Asked at run time, so one build suits all. */
#include <stddef.h>

#include "loops.h"

#if defined(__x86_64__)
#include <cpuid.h>

/* Not __builtin_cpu_supports: older compilers do not know this feature by name. */
static bool has_f16c(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}
#endif

extern const ng_loops ng_loops_avx512, ng_loops_avx2, ng_loops_neon, ng_loops_portable;

int ng_prefetch_distance;

const ng_loops *ng_supported_loops(int index) {
    const ng_loops *found[3];
    int count = 0;
#if defined(__x86_64__)
    /* Intel's own prefetcher stops at each 4 KiB page, and help is worth a tenth there. On AMD
     * it costs more than it gains. */
    ng_prefetch_distance = __builtin_cpu_is("intel") ? 2048 : 0;
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq"))
        found[count++] = &ng_loops_avx512;
    if (__builtin_cpu_supports("avx2") && has_f16c()) found[count++] = &ng_loops_avx2;
#elif defined(__aarch64__)
    found[count++] = &ng_loops_neon;
#endif
    found[count++] = &ng_loops_portable;
    return index < count ? found[index] : NULL;
}
