// Intel's Advanced Matrix Extensions: eight tile registers, and a bfloat16 matmul on them.
// It multiplies two left tiles by two right ones, which takes all eight.
#pragma once

#include "tiles.h"

// A thread may use the tiles while it has one of these. Other libraries run on the same threads with shapes
// of their own, and llama.cpp sets those only once. So whatever was there is put back. Loading an empty
// configuration releases the tiles.
//
// The instructions are written out because GCC 12's intrinsics do not say what memory they read.
class AmxScope {
 public:
  AmxScope() {
    __asm__ volatile("sttilecfg %0" : "=m"(before_));
    __asm__ volatile("ldtilecfg %0" ::"m"(kConfiguration));
  }
  ~AmxScope() { __asm__ volatile("ldtilecfg %0" ::"m"(before_)); }
  AmxScope(const AmxScope&) = delete;

 private:
  struct alignas(kLine) Configuration {
    std::uint8_t palette;
    std::uint8_t reserved[15];
    std::uint16_t row_bytes[16];
    std::uint8_t rows[16];
  };
  static constexpr Configuration kConfiguration = {
      1, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};

  Configuration before_;
};

template <int Register>
INLINE void amx_load(const void* from, i64 stride = kLine) {
  __asm__ volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(Register) : "memory");
}

// For data that is read once, and should not push other data out of the first-level cache.
template <int Register>
INLINE void amx_stream(const void* from) {
  __asm__ volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(i64(kLine)), "i"(Register) : "memory");
}

template <int Register>
INLINE void amx_store(void* to, i64 stride) {
  __asm__ volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(Register) : "memory");
}

template <int Register>
INLINE void amx_zero() {
  __asm__ volatile("tilezero %%tmm%c0" ::"i"(Register));
}

template <int Sums, int Left, int Right>
INLINE void amx_multiply() {
  __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
}

// sums = (add ? sums : 0) + left * right, over `steps` tiles of depth. `sums` is [kAmxSide, kAmxSide].
// With 16 `rows` or fewer, the second row of left tiles and the lower half of the sums are not touched.
// The right side should be in the first-level cache. `each_step(step)` runs while the tiles are busy.
template <class EachStep>
INLINE void amx_matmul(AmxOperand left, AmxOperand right, i64 steps, i64 rows, bool add, float* sums,
                       EachStep each_step) {
  constexpr i64 kStride = kAmxSide * sizeof(float);
  const bool tall = rows > kAmxRows;
  float* const lower = sums + kAmxRows * kAmxSide;
  add ? amx_load<0>(sums, kStride) : amx_zero<0>();
  add ? amx_load<1>(sums + kLanes, kStride) : amx_zero<1>();
  if (tall) {
    add ? amx_load<2>(lower, kStride) : amx_zero<2>();
    add ? amx_load<3>(lower + kLanes, kStride) : amx_zero<3>();
  }
  for (i64 step = 0; step < steps; step++) {
    amx_stream<4>(left.tiles + step);
    amx_load<6>(right.tiles + step);
    amx_multiply<0, 4, 6>();
    amx_load<7>(right.tiles + right.apart + step);
    amx_multiply<1, 4, 7>();
    if (tall) {
      amx_stream<5>(left.tiles + left.apart + step);
      amx_multiply<2, 5, 6>();
      amx_multiply<3, 5, 7>();
    }
    each_step(step);
  }
  amx_store<0>(sums, kStride);
  amx_store<1>(sums + kLanes, kStride);
  if (tall) {
    amx_store<2>(lower, kStride);
    amx_store<3>(lower + kLanes, kStride);
  }
}
