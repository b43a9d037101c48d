// The layout of AMX's tiles, 16 rows by 64 bytes, which suits the bfloat16 dot product too.
//
// A tile holds one of three things:
//   sums    16 rows of 16 float32
//   left    16 rows of 32 bfloat16
//   right   16 rows, each with two consecutive bfloat16 of every output column. A panel is already so.
#pragma once

#include "simd.h"

constexpr int kAmxRows = 16;
constexpr int kAmxDepth = 32;  // the columns that one instruction sums over
constexpr int kAmxSide = 32;   // the rows, and the columns, of two tiles by two

struct alignas(kLine) AmxTile {
  Bits rows[kAmxRows];
};
constexpr i64 kAmxTileFloats = sizeof(AmxTile) / sizeof(float);

// Two rows of tiles: the second is `apart` tiles after the first.
struct AmxOperand {
  const AmxTile* tiles;
  i64 apart;
};

// 32 bfloat16 in order, rounded to nearest.
INLINE Bits to_bfloat16(Vec first, Vec second) { return Bits(_mm512_cvtne2ps_pbh(second, first)); }

// What rounding to bfloat16 takes from `x`.
INLINE Vec rounding_error(Vec x) { return x - Vec(widen(Shorts(_mm512_cvtneps_pbh(x))) << 16); }

// The first kAmxDepth of `count` values. Zeros fill the rest.
template <class T>
INLINE std::pair<Vec, Vec> load_two(const T* from, i64 count) {
  if (count >= kAmxDepth) return {load(from), load(from + kLanes)};
  if (count <= kLanes) return {load(from, count), Vec{}};
  return {load(from), load(from + kLanes, count - kLanes)};
}

// A row of a right tile: each lane gets its value of `even`, and then that of `odd`.
INLINE Bits right_row(Vec even, Vec odd) {
  const Ints lanes = lane_numbers();
  return Bits(
      _mm512_permutexvar_epi16(__m512i(lanes | (lanes + kLanes) << 16), __m512i(to_bfloat16(even, odd))));
}
