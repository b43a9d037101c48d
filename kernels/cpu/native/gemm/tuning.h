// The matmul's tuning that is the same for every instruction set. Tile sizes are in isa/.
#pragma once

#include <unistd.h>

#include "../simd/simd.h"

// Which method a matmul uses, by its count of input rows.
constexpr i64 kLeastRowsForBf16Dot = 4;      // with fewer, memory is the limit, so rounding gains nothing
constexpr i64 kMostRowsForNibbles = 16;      // with more, two int8 dots of nibbles are no faster than floats
// With more, even cheap codes are unpacked only once. That is measured to gain on AVX2 and with VNNI alone.
#ifdef SPECLOOM_VNNI
constexpr i64 kMostRowsForCheapCodes = 64;
#else
constexpr i64 kMostRowsForCheapCodes = kLanes == 8 ? 6 : std::numeric_limits<i64>::max();
#endif
constexpr int kMostRowsForCostlyCodes = 2;   // with more, codes that are not cheap are unpacked only once
constexpr int kMostRowsForDirectScales = 2;  // with more, scales are turned into floats only once
constexpr i64 kLeastRowsForInt16Codes = 7;   // with fewer, staging bytes as 16-bit integers does not pay off
constexpr i64 kLeastRowsForInt16Floats = 10;  // the same, for bfloat16
constexpr i64 kLeastRowsToDecode = 128;      // with these, widening each 16-bit weight only once pays off
constexpr i64 kLeastRowsForAmxPacked = 17;   // with fewer, AVX-512's byte dot product is as fast
constexpr i64 kLeastRowsForAmxFloat16 = 17;  // with fewer, widening to float32 is as fast

// How a matmul is divided among threads.
constexpr i64 kJobRows = 576;       // every panel reads all of a job's input rows, so they must stay in cache
constexpr i64 kTasksPerThread = 4;  // at least, so that a slow thread does not hold up the rest
constexpr i64 kMostBlockPanels = 16;
constexpr i64 kMostStreamPanels = 32;  // with few rows, a thread reads this many that lie together
constexpr i64 kColumnsToDivide = 512;  // a part of the columns starts at a multiple of this

// How many columns of a weight are decoded to float32 at a time.
constexpr i64 kFewDecodedRows = 32;
constexpr i64 kDepthForFewRows = 96;    // fits the first-level cache
constexpr i64 kDepthForManyRows = 512;  // fits the second-level cache

// The AMX matmul, in steps of 32 columns and in pairs of panels.
constexpr i64 kAmxPieceSteps = 16;  // a piece of weights then takes 32 KiB of the first-level cache
// For inputs that the second-level cache cannot hold. It then has a block's sums, and the inputs of two
// pieces.
constexpr i64 kAmxBlockPairs = 8;
constexpr i64 kAmxBlockedPieceSteps = 8;

// How far ahead weights are prefetched, in bytes.
#ifdef SPECLOOM_ZEN
constexpr i64 kTileAhead = 1152;
#else
constexpr i64 kTileAhead = kLanes == 8 ? 512 : 768;
#endif
constexpr i64 kDecodeAhead = 2048;
constexpr i64 kHeadStartPerGroup = 128;  // about what memory delivers while one group's factors are read

// The size of one core's second-level cache.
inline i64 cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const i64 bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (bytes > 0) return std::clamp<i64>(bytes, 256 << 10, 2 << 20);
#endif
  return 512 << 10;
}
