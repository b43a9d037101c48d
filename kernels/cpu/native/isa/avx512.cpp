// AVX-512 F, BW, DQ and VL.
#ifndef __clang__
// GCC 12 warns of its own header.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#define SPECLOOM_LANES 16
#include "../simd/vector.h"

// A tile of sums, in rows by vectors: each row also takes one of 15 address registers.
constexpr int kTileRows = 8;
constexpr int kTileVectors = 2;
// The same, for weights that were just decoded into the cache.
constexpr int kCachedRows = 6;
constexpr int kCachedVectors = 4;

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE void add_product(Vec& sum, Vec a, Vec b) { sum = multiply_add(a, b, sum); }
INLINE Bits widen(Shorts x) { return Bits(_mm512_cvtepu16_epi32(__m256i(x))); }
INLINE Ints widen(Bytes x) { return Ints(_mm512_cvtepi8_epi32(__m128i(x))); }
INLINE Vec from_float16(Shorts x) { return _mm512_cvtph_ps(__m256i(x)); }

INLINE Bits look_up(Bits table, Bits nibbles) {
  return Bits(_mm512_shuffle_epi8(__m512i(table), __m512i(nibbles)));
}

#define SPECLOOM_GATHER
// Merging into zeros keeps a gather from waiting for whatever its register last held.
INLINE Bits gather(const std::uint32_t* table, Bits places) {
  __mmask16 all = 0xffff;
  __asm__("" : "+k"(all));
  return Bits(_mm512_mask_i32gather_epi32(_mm512_setzero_si512(), all, __m512i(places), table, 4));
}

#define SPECLOOM_BYTE_DOT
// The tile of the int8 matmul.
#ifdef SPECLOOM_ZEN
constexpr int kDotRows = 6;  // its dots and its sums then all stay in registers
#else
constexpr int kDotRows = 8;
#endif
constexpr int kDotVectors = 2;

#ifdef SPECLOOM_VNNI
constexpr Dot kDot = Dot::kUnsigned;
INLINE void add_dots(Ints& sum, Bits codes, Bits x) {
  Ints held = sum;  // were the operand an element of an array, GCC would keep storing that
  __asm__("vpdpbusd %2, %1, %0" : "+v"(held) : "v"(codes), "v"(x));
  sum = held;
}
INLINE Ints dots_total(Ints sum) { return sum; }
#else
constexpr Dot kDot = Dot::kHalves;
INLINE void add_dots(Ints& sum, Bits codes, Bits x) {
  Ints pairs;
  __asm__("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(codes), "v"(x));
}
INLINE Ints dots_total(Ints sum) { return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1))); }
#endif

#ifdef SPECLOOM_PAIR_DOT
// Each lane of a and b is two bfloat16; both products are added to that lane of c.
INLINE Vec pair_dot(Bits a, Bits b, Vec c) { return _mm512_dpbf16_ps(c, __m512bh(a), __m512bh(b)); }
#endif

#include "../runtime/program.h"
