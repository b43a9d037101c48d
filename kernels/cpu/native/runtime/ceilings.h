// Measures this machine's peak memory bandwidth and arithmetic rates, for a profile to compare with.
#pragma once

#include <atomic>

#include "operands.h"
#include "threads.h"

#ifdef SPECLOOM_AMX
#include "../simd/amx.h"
#endif

// Keeps the work that made `x` from being optimised away.
template <class V>
INLINE void keep(V x) {
  [[maybe_unused]] volatile auto first = lane_sum(Vec(x));
}

// Reads `bytes` in several streams at once, which is how memory delivers most.
template <int Streams>
OUTLINED void read_through(const char* data, i64 bytes) {
  const i64 length = bytes / Streams / kLine * kLine;
  Bits sums[Streams] = {};
  for (i64 at = 0; at < length; at += kLine) {
    UNROLLED_FOR (int s = 0; s < Streams; s++) {
      prefetch(data, s * length + at + 512);
      sums[s] += read<Bits>(data + s * length + at);
    }
  }
  UNROLLED_FOR (int s = 0; s < Streams; s++) keep(sums[s]);
}

constexpr int kChains = kLanes == 8 ? 12 : 16;  // independent sums, which hide the latency of an addition

template <class Sum, class Add>
OUTLINED void repeat(i64 rounds, Add add) {
  Sum sums[kChains];
  UNROLLED_FOR (int i = 0; i < kChains; i++) sums[i] = Sum{} + std::int16_t(i + 1);
  for (i64 round = 0; round < rounds; round++)
    UNROLLED_FOR (int i = 0; i < kChains; i++) add(sums[i]);
  UNROLLED_FOR (int i = 0; i < kChains; i++) keep(sums[i]);
}

// Bytes read a second, or arithmetic operations a second, or 0 where there is no such instruction.
// `data` is at least a line of ordinary numbers; to measure reading, it must be far larger than any cache.
EXPORT double specloom_ceiling(int ceiling, int threads, const char* data, i64 bytes, int streams) {
  const Ceiling kind = Ceiling(ceiling);
  constexpr i64 kRounds = 1 << 23;
  const Bits any = read<Bits>(data);
  double done_by_each = 0;
  double seconds = 0;
  int started = 1;
  std::atomic<int> ready{0};
  std::atomic<int> finished{0};
  std::atomic<i64> claimed{0};
  on_threads(threads, [&](int thread, int team) {
    ready++;
    wait_until([&] { return ready == team; });
    const double start = now();
    double done = 0;
    if (kind == Ceiling::kRead) {
      // Threads claim pieces, as they do in a matmul, so that a slow core does not set the rate.
      // The odd size keeps a piece's streams in different cache sets.
      constexpr i64 kPiece = (4 << 20) + 40 * kLine;
      for (i64 first; (first = claimed.fetch_add(kPiece)) < bytes;)
        with_constant<8>(streams,
                         [&](auto count) { read_through<count()>(data + first, std::min(kPiece, bytes - first)); });
      done = double(bytes) / team;
    } else if (kind == Ceiling::kFloat32) {
      repeat<Vec>(kRounds, [x = Vec(any)](Vec& sum) INLINED { add_product(sum, x, sum); });
      done = 2.0 * kRounds * kChains * kLanes;
    }
#ifdef SPECLOOM_PAIR_DOT
    if (kind == Ceiling::kBfloat16) {
      repeat<Vec>(kRounds, [any](Vec& sum) INLINED { sum = pair_dot(any, any, sum); });
      done = 4.0 * kRounds * kChains * kLanes;
    }
#endif
#ifdef SPECLOOM_AMX
    if (kind == Ceiling::kBfloat16) {
      constexpr int kSteps = 8;
      constexpr i64 kPasses = kRounds / 64;
      AmxTile tiles[2 * kSteps];
      for (AmxTile& tile : tiles) std::fill_n(tile.rows, kAmxRows, any);
      alignas(kLine) float sums[kAmxSide * kAmxSide];
      const AmxScope scope;
      for (i64 pass = 0; pass < kPasses; pass++)
        amx_matmul({tiles, kSteps}, {tiles, kSteps}, kSteps, kAmxSide, false, sums, [](i64) {});
      done = 2.0 * kPasses * kSteps * kAmxDepth * kAmxSide * kAmxSide;
    }
#endif
#ifdef SPECLOOM_BYTE_DOT
    if (kind == Ceiling::kInt8) {
      repeat<Ints>(kRounds, [any](Ints& sum) INLINED { add_dots(sum, any, any); });
      done = 8.0 * kRounds * kChains * kLanes;
    }
#endif
    finished++;
    if (thread == 0) {
      wait_until([&] { return finished == team; });
      done_by_each = done;
      seconds = now() - start;
      started = team;
    }
  });
  return started * done_by_each / seconds;
}
