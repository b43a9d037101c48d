// Moving 32-bit words between the lanes of several vectors.
#pragma once

#include "simd.h"

constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

// These lanes of `a` followed by `b`.
template <int... Place>
INLINE Bits pick(Bits a, Bits b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Place...);
#else
  return __builtin_shuffle(a, b, Ints{Place...});
#endif
}

// Exchanges the off-diagonal squares of side Distance that lie in two rows of a matrix.
template <int Distance, int... Lane>
INLINE void exchange(Bits& a, Bits& b, std::integer_sequence<int, Lane...>) {
  const Bits upper = pick<(Lane & Distance ? kLanes + Lane - Distance : Lane)...>(a, b);
  b = pick<(Lane & Distance ? kLanes + Lane : Lane + Distance)...>(a, b);
  a = upper;
}

template <int Distance = kLanes / 2>
INLINE void transpose(Bits (&square)[kLanes]) {
  UNROLLED_FOR (int i = 0; i < kLanes; i++)
    if (!(i & Distance)) exchange<Distance>(square[i], square[i + Distance], kEachLane);
  if constexpr (Distance > 1) transpose<Distance / 2>(square);
}

// Lane i of the result is the sum of the lanes of vector i. The vectors are overwritten.
template <int Distance = kLanes / 2>
INLINE Vec lane_sums(Vec (&vectors)[kLanes]) {
  UNROLLED_FOR (int i = 0; i < Distance; i++) {
    Bits a = Bits(vectors[i]);
    Bits b = Bits(vectors[i + Distance]);
    exchange<Distance>(a, b, kEachLane);
    vectors[i] = Vec(a) + Vec(b);
  }
  if constexpr (Distance > 1) return lane_sums<Distance / 2>(vectors);
  return vectors[0];
}

// The even lanes of `a` and `b` go to `a`, and the odd ones to `b`.
template <int... Lane>
INLINE void unzip(Vec& a, Vec& b, std::integer_sequence<int, Lane...>) {
  const Bits even = pick<(2 * Lane)...>(Bits(a), Bits(b));
  b = Vec(pick<(2 * Lane + 1)...>(Bits(a), Bits(b)));
  a = Vec(even);
}

// The inverse of `unzip`.
template <int... Lane>
INLINE void zip(Vec& a, Vec& b, std::integer_sequence<int, Lane...>) {
  const Bits first = pick<(Lane % 2 * kLanes + Lane / 2)...>(Bits(a), Bits(b));
  b = Vec(pick<(Lane % 2 * kLanes + (kLanes + Lane) / 2)...>(Bits(a), Bits(b)));
  a = Vec(first);
}
