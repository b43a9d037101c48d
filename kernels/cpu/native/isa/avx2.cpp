// AVX2 with FMA and F16C.
#include <immintrin.h>

#define SPECLOOM_LANES 8
#include "../vector.h"

constexpr int kTileRows = 6, kTileVectors = 2;  // 12 sums in 16 registers

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Bits widen(Shorts x) { return Bits(_mm256_cvtepu16_epi32(__m128i(x))); }
INLINE Ints widen(Bytes x) { return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(i64(x)))); }
INLINE Vec from_float16(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }

// A tile uses every register. Given the intrinsic, GCC moves sums between them and spills some.
INLINE void add_product(Vec& sum, Vec a, Vec b) {
  __asm__("vfmadd231ps %1, %2, %0" : "+x"(sum) : "x"(a), "x"(b));
}

#include "../program.h"
