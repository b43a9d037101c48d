// Arm's NEON, with the dot product of Armv8.2.
#include <arm_neon.h>

#define SPECLOOM_LANES 4
#include "../simd/vector.h"

// A tile of sums, in rows by vectors: 24 sums in 32 registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = 4;
// The same, for weights that were just decoded into the cache.
constexpr int kCachedRows = kTileRows;
constexpr int kCachedVectors = kTileVectors;

INLINE Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
INLINE void add_product(Vec& sum, Vec a, Vec b) { sum = multiply_add(a, b, sum); }
INLINE Bits widen(Shorts x) { return vmovl_u16(x); }
INLINE Ints widen(Bytes x) { return __builtin_convertvector(x, Ints); }
INLINE Vec from_float16(Shorts x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }

INLINE Bits look_up(Bits table, Bits nibbles) {
  return Bits(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(nibbles)));
}

#define SPECLOOM_BYTE_DOT
constexpr Dot kDot = Dot::kSigned;
// The tile of the int8 matmul.
constexpr int kDotRows = 4;
constexpr int kDotVectors = 4;

INLINE void add_dots(Ints& sum, Bits codes, Bits x) { sum = vdotq_s32(sum, int8x16_t(codes), int8x16_t(x)); }
INLINE Ints dots_total(Ints sum) { return sum; }

#ifdef SPECLOOM_MATRIX_DOT
// The dots of two rows of inputs with four rows of weights, as two squares of 2 by 2.
struct Squares {
  int32x4_t left;
  int32x4_t right;

  // Eight columns: `first` and `second` have four of each row of weights.
  INLINE void add(Bits first, Bits second, const std::int8_t* upper, const std::int8_t* lower) {
    const int8x16_t x = vcombine_s8(vld1_s8(upper), vld1_s8(lower));
    left = vmmlaq_s32(left, x, int8x16_t(vzip1q_u32(first, second)));
    right = vmmlaq_s32(right, x, int8x16_t(vzip2q_u32(first, second)));
  }

  INLINE Ints row(int index) const {
    return Ints(index ? vzip2q_s64(int64x2_t(left), int64x2_t(right))
                      : vzip1q_s64(int64x2_t(left), int64x2_t(right)));
  }
};
#endif

#include "../runtime/program.h"
