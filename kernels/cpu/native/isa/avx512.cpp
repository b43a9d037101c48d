// AVX-512 F, BW, DQ and VL.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own header
#endif
#include <immintrin.h>

#define SPECLOOM_LANES 16
#include "../vector.h"

constexpr int kTileRows = 8, kTileVectors = 2;  // each row also takes one of 15 address registers

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE void add_product(Vec& sum, Vec a, Vec b) { sum = multiply_add(a, b, sum); }
INLINE Bits widen(Shorts x) { return Bits(_mm512_cvtepu16_epi32(__m256i(x))); }
INLINE Ints widen(Bytes x) { return Ints(_mm512_cvtepi8_epi32(__m128i(x))); }
INLINE Vec from_float16(Shorts x) { return _mm512_cvtph_ps(__m256i(x)); }

#ifdef SPECLOOM_PAIR_DOT
// Each lane of a and b is two bfloat16; both products are added to that lane of c.
INLINE Vec pair_dot(Bits a, Bits b, Vec c) { return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b)); }
#endif

#include "../program.h"
