// Loads, stores and loops over vectors, for any number of lanes.
#pragma once

#include <algorithm>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "vector.h"

constexpr int kStrip = kTileVectors * kLanes;  // floats in one row of a register tile
constexpr int kLine = 64;                      // bytes in a cache line
constexpr float kInfinity = std::numeric_limits<float>::infinity();

constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
constexpr i64 round_up(i64 a, i64 b) { return ceil_div(a, b) * b; }

template <int N>
using Int = std::integral_constant<int, N>;

// Calls body(Int<n>()), which turns a run-time `n` in [1, Most] into a compile-time constant.
template <int Most, class Body>
INLINE void with_constant(i64 n, Body body) {
  if constexpr (Most > 1)
    if (n < Most) return with_constant<Most - 1>(n, body);
  body(Int<Most>());
}

// Calls body(i, lanes) for each vector of [0, n). `lanes` is a constant for all but a partial last one.
template <class Body>
INLINE void for_vectors(i64 n, Body body) {
  i64 i = 0;
  for (; i + kLanes <= n; i += kLanes) body(i, Int<kLanes>());
  if (i < n) body(i, int(n - i));
}

INLINE Vec splat(float x) { return x - Vec{}; }  // `x + 0` would cost an addition, since it turns -0 into +0

INLINE Bits splat_word(const void* from) {
  std::uint32_t word;
  std::memcpy(&word, from, sizeof word);
  return Bits{} + word;
}

// `= {}` would clear the sums in memory, and GCC may then leave them there.
template <int Rows, int Vectors>
INLINE void clear(Vec (&sums)[Rows][Vectors]) {
  UNROLLED_FOR (int r = 0; r < Rows; r++)
    UNROLLED_FOR (int v = 0; v < Vectors; v++) sums[r][v] = Vec{};
}

// Stops the compiler from hoisting loads above this point, which would make it spill registers.
INLINE void compiler_barrier() { __asm__ volatile("" ::: "memory"); }

// Gives up the registers that hold `x`. Left to itself, the compiler would spill what an inner loop needs.
template <class T>
INLINE void keep_in_memory(T& x) {
  __asm__ volatile("" : "+m"(x));
}

// Lanes past the count read as zero.
template <class V, class T>
INLINE V read(const T* from, int lanes = kLanes) {
  V x{};
  std::memcpy(&x, from, lanes * (sizeof(V) / kLanes));
  return x;
}

template <class V, class T>
INLINE void write(T* to, V x, int lanes = kLanes) {
  std::memcpy(to, &x, lanes * (sizeof(V) / kLanes));
}

INLINE Vec load(const float* from, int lanes = kLanes) { return read<Vec>(from, lanes); }
INLINE Vec load(const Float16* from, int lanes = kLanes) { return from_float16(read<Shorts>(from, lanes)); }
INLINE Vec load(const BFloat16* from, int lanes = kLanes) {
  return Vec(widen(read<Shorts>(from, lanes)) << 16);
}

INLINE Vec to_float(Ints x) { return __builtin_convertvector(x, Vec); }

INLINE Vec load(const std::int8_t* from, int lanes = kLanes) {
  return to_float(widen(read<Bytes>(from, lanes)));
}

INLINE void store(float* to, Vec x, int lanes = kLanes) { write(to, x, lanes); }

// Both narrow types round to nearest, and ties to even.
INLINE void store(BFloat16* to, Vec x, int lanes = kLanes) {
  const Bits bits = Bits(x);
  const Bits rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  write(to, __builtin_convertvector(x == x ? rounded : Bits{} + 0x7fc0, Shorts), lanes);
}

INLINE void store(Float16* to, Vec x, int lanes = kLanes) {
  const Bits bits = Bits(x) & 0x7fffffff;
  const Vec size = Vec(bits);
  const Bits normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Bits subnormal = Bits(size + 0.5f) & 0x7ff;  // floats near 0.5 are 2^-24 apart, as these are
  const Bits special = x == x ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits rounded = size < 0x1p-14f ? subnormal : size < 65536.0f ? normal : special;
  write(to, __builtin_convertvector(rounded | (Bits(x) >> 16 & 0x8000), Shorts), lanes);
}

// GCC would make a direct conversion one lane at a time.
INLINE Bytes low_bytes(Ints x) { return __builtin_convertvector(__builtin_convertvector(x, Shorts), Bytes); }

// `x` must be within int8's range. Floats near 1.5 * 2^23 are whole numbers, so adding that rounds `x` to
// nearest, with ties to even, and leaves it in the low bits.
INLINE void store(std::int8_t* to, Vec x, int lanes = kLanes) {
  write(to, low_bytes(Ints(x + 0x1.8p23f)), lanes);
}

template <class To, class From>
INLINE void convert(To* to, const From* from, i64 n) {
  for_vectors(n, [&](i64 i, auto lanes) INLINED { store(to + i, load(from + i, lanes), lanes); });
}

#ifndef SPECLOOM_GATHER
INLINE Bits gather(const std::uint32_t* table, Bits places) {
  Bits found{};
  UNROLLED_FOR (int lane = 0; lane < kLanes; lane++) found[lane] = table[places[lane]];
  return found;
}
#endif

// Each lane picks one of 16 floats, by its low four bits.
INLINE Vec look_up_floats(const char* table, Bits places) {
#if SPECLOOM_LANES == 16
  return _mm512_permutexvar_ps(__m512i(places), read<Vec>(table));
#else
  return Vec(gather(reinterpret_cast<const std::uint32_t*>(table), places & 15));
#endif
}

INLINE Vec magnitude(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

// Where either is NaN, these give x.
INLINE Vec at_least(Vec x, Vec low) { return low > x ? low : x; }
INLINE Vec at_most(Vec x, Vec high) { return high < x ? high : x; }

template <int... Lane>
INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}
INLINE Ints lane_numbers() { return lane_numbers(std::make_integer_sequence<int, kLanes>()); }

template <int Distance, int... Lane>
INLINE Vec swap_lanes(Vec x, std::integer_sequence<int, Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(x, x, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(x, Ints{(Lane ^ Distance)...});
#endif
}

template <int Distance>
INLINE Vec swap_lanes(Vec x) {
  return swap_lanes<Distance>(x, std::make_integer_sequence<int, kLanes>());
}

template <int Distance = kLanes / 2, class Combine>
INLINE float reduce(Vec x, Combine combine) {
  x = combine(x, swap_lanes<Distance>(x));
  if constexpr (Distance > 1) return reduce<Distance / 2>(x, combine);
  return x[0];
}

INLINE float lane_sum(Vec x) {
  return reduce(x, [](Vec a, Vec b) INLINED { return a + b; });
}
INLINE float lane_max(Vec x) {
  return reduce(x, [](Vec a, Vec b) INLINED { return at_least(a, b); });
}

INLINE float sum_of_squares(const float* x, i64 n) {
  Vec sum{};
  for_vectors(n, [&](i64 i, auto lanes) INLINED {
    const Vec value = load(x + i, lanes);
    sum = multiply_add(value, value, sum);
  });
  return lane_sum(sum);
}

// The address may lie past the end of a buffer, which is undefined for a pointer. So it is an integer sum.
INLINE void prefetch(const void* base, i64 offset) {
  __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(base) + offset), 0, 3);
}

INLINE void prefetch_bytes(const void* base, i64 offset, i64 bytes) {
  for (i64 line = 0; line < bytes; line += kLine) prefetch(base, offset + line);
}

// Memory delivers most to several streams at once. A Xeon's delivers a fifth more to eight than to four, and
// a Zen's up to a tenth less.
#ifdef SPECLOOM_ZEN
constexpr int kStreams = 4;
#else
constexpr int kStreams = kLanes == 16 ? 8 : 4;
#endif

// Of `whole` bytes, the same part of each stream. It takes a line of each in turn.
INLINE void prefetch_streams(const void* base, i64 whole, i64 done, i64 bytes) {
  for (i64 at = done / kStreams; at < (done + bytes) / kStreams; at += kLine)
    UNROLLED_FOR (int stream = 0; stream < kStreams; stream++) prefetch(base, at + stream * (whole / kStreams));
}

// Part `index` of so many bytes, in whole lines.
template <int Bytes, int Parts>
INLINE void prefetch_part(const void* base, i64 offset, int index) {
  constexpr int kLines = Bytes / kLine;
  UNROLLED_FOR (int line = index * kLines / Parts; line < (index + 1) * kLines / Parts; line++)
    prefetch(base, offset + line * kLine);
}
