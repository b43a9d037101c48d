// A decode step is bound by memory, which would lie idle during its small operations and at each barrier.
// So a thread that waits fetches the start of its own share of the next matmul's weights.
#pragma once

#include "../simd/simd.h"

struct Stretch {
  const char* data = nullptr;
  i64 bytes = 0;
  i64 streams = 1;       // that a thread reads its share in
  i64 stream_bytes = 0;  // at most
};

class IdlePrefetch {
 public:
  // Fetches a few more lines. It starts again when `next` is another.
  INLINE void step(const Stretch* next, int thread, int threads) {
    constexpr i64 kMostBytes = 384 << 10;  // the second-level cache holds these
    constexpr i64 kStepLines = 8;
    if (!next) return;
    if (next != stretch_) {
      stretch_ = next;
      apart_ = std::min(next->bytes / threads / next->streams, next->stream_bytes);
      at_ = next->bytes * thread / threads;
      end_ = at_ + std::min(apart_, kMostBytes / next->streams);
    }
    for (i64 lines = 0; lines < kStepLines && at_ < end_; lines += next->streams, at_ += kLine)
      for (i64 stream = 0; stream < next->streams; stream++) prefetch(next->data, at_ + stream * apart_);
  }

 private:
  const Stretch* stretch_ = nullptr;
  i64 apart_ = 0;  // from one stream to the next
  i64 at_ = 0;
  i64 end_ = 0;
};
