// AVX2 with FMA and F16C.
#include <immintrin.h>

#define SPECLOOM_LANES 8
#include "../simd/vector.h"

// A tile of sums, in rows by vectors: 12 sums in 16 registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = 2;
// The same, for weights that were just decoded into the cache.
constexpr int kCachedRows = kTileRows;
constexpr int kCachedVectors = kTileVectors;

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Bits widen(Shorts x) { return Bits(_mm256_cvtepu16_epi32(__m128i(x))); }
INLINE Ints widen(Bytes x) { return Ints(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(i64(x)))); }
INLINE Vec from_float16(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }

// A tile uses every register. Given the intrinsic, GCC moves sums between them and spills some.
INLINE void add_product(Vec& sum, Vec a, Vec b) {
  __asm__("vfmadd231ps %1, %2, %0" : "+x"(sum) : "x"(a), "x"(b));
}

INLINE Bits look_up(Bits table, Bits nibbles) {
  return Bits(_mm256_shuffle_epi8(__m256i(table), __m256i(nibbles)));
}

#define SPECLOOM_GATHER
INLINE Bits gather(const std::uint32_t* table, Bits places) {
  return Bits(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(places), 4));
}

#define SPECLOOM_BYTE_DOT
constexpr Dot kDot = Dot::kHalves;
// The tile of the int8 matmul.
constexpr int kDotRows = 6;
constexpr int kDotVectors = 2;

INLINE void add_dots(Ints& sum, Bits codes, Bits x) {
  Ints pairs;
  __asm__("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(codes), "x"(x));
}
#define SPECLOOM_HALVES_DOT
INLINE Ints half_dots(Bits codes, Bits x) {
  Ints pairs;
  __asm__("vpmaddubsw %2, %1, %0" : "=x"(pairs) : "x"(codes), "x"(x));
  return pairs;
}
INLINE Ints dots_total(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }

// Each lane is two 16-bit integers.
#define SPECLOOM_INT16_DOT
// Both products go into the lane, for two vectors of weights. `x` is overwritten, which spares a register.
INLINE void add_pair_dots(Ints (&sums)[2], const Bits (&weights)[2], Bits x) {
  Ints first;
  __asm__ volatile("vpmaddwd %3, %4, %2\n vpmaddwd %3, %5, %3\n vpaddd %2, %0, %0\n vpaddd %3, %1, %1"
                   : "+x"(sums[0]), "+x"(sums[1]), "=&x"(first), "+&x"(x)
                   : "x"(weights[0]), "x"(weights[1]));
}
INLINE Bits larger_halves(Bits a, Bits b) { return Bits(_mm256_max_epu16(__m256i(a), __m256i(b))); }
INLINE Bits join_halves(Bits low, Bits high) {
  return Bits(_mm256_blend_epi16(__m256i(low), __m256i(high), 0xaa));
}
// The first or the second two signed bytes of each lane, times `factors` / 128, rounded.
INLINE Bits scale_byte_pair(Bits bytes, int pair, Bits factors) {
  const Bits places = Bits{0, 4, 8, 12, 0, 4, 8, 12} * 0x01000100 + (pair ? 0x03800280 : 0x01800080);
  return Bits(_mm256_mulhrs_epi16(__m256i(look_up(bytes, places)), __m256i(factors)));
}

#include "../runtime/program.h"
