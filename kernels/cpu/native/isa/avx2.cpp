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
INLINE Ints dots_total(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }

#include "../runtime/program.h"
