// Any processor, through the vector extensions of GCC and clang. Four lanes are NEON or SSE2.
#define SPECLOOM_LANES 4
#include "../vector.h"

#ifdef __aarch64__
constexpr int kTileRows = 6, kTileVectors = 4;  // 24 sums in 32 registers
#else
constexpr int kTileRows = 2, kTileVectors = 4;
#endif

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE void add_product(Vec& sum, Vec a, Vec b) { sum = multiply_add(a, b, sum); }

INLINE Bits widen(Shorts x) { return __builtin_convertvector(x, Bits); }
INLINE Ints widen(Bytes x) { return __builtin_convertvector(x, Ints); }

INLINE Vec from_float16(Shorts x) {
  const Bits bits = widen(x), size = bits & 0x7fff;
  const Bits normal = (size << 13) + (112u << 23), special = (size << 13) | 0x7f800000;
  const Bits subnormal = Bits(__builtin_convertvector(Ints(size), Vec) * 0x1p-24f);
  return Vec((size < 0x400 ? subnormal : size < 0x7c00 ? normal : special) | (bits & 0x8000) << 16);
}

#include "../program.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

// How many of avx2, avx512 and avx512_bf16 this machine runs; each needs those before it.
// It lives here because the other libraries must not be loaded until the answer is known.
EXPORT int specloom_x86_level() {
#ifdef __x86_64__
  unsigned a, b, c, d;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c >> 29 & 1);
  const bool bf16 = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 5 & 1);
  // Unlike cpuid, these also ask whether the operating system saves the registers.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !f16c) return 0;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return 1;
  return bf16 ? 3 : 2;
#else
  return 0;
#endif
}
