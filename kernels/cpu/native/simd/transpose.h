// Transposing a square of 32-bit words in registers.
#pragma once

#include "simd.h"

// Exchanges the off-diagonal squares of side Distance that lie in two rows of a matrix.
template <int Distance, int... Lane>
INLINE void exchange(Bits& a, Bits& b, std::integer_sequence<int, Lane...>) {
  const Bits upper = a;
  const Bits lower = b;
#ifdef __clang__
  a = __builtin_shufflevector(upper, lower, (Lane & Distance ? kLanes + Lane - Distance : Lane)...);
  b = __builtin_shufflevector(upper, lower, (Lane & Distance ? kLanes + Lane : Lane + Distance)...);
#else
  a = __builtin_shuffle(upper, lower, Ints{(Lane & Distance ? kLanes + Lane - Distance : Lane)...});
  b = __builtin_shuffle(upper, lower, Ints{(Lane & Distance ? kLanes + Lane : Lane + Distance)...});
#endif
}

template <int Distance = kLanes / 2>
INLINE void transpose(Bits (&square)[kLanes]) {
  UNROLLED_FOR (int i = 0; i < kLanes; i++)
    if (!(i & Distance))
      exchange<Distance>(square[i], square[i + Distance], std::make_integer_sequence<int, kLanes>());
  if constexpr (Distance > 1) transpose<Distance / 2>(square);
}
