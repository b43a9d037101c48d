// A decode step is bound by memory, which would lie idle during its small operations and at each barrier.
// So a thread that waits fetches the start of its own share of the next matmul's weights.
#pragma once

#include "../simd/simd.h"

struct Stretch {
  const char* data = nullptr;
  i64 bytes = 0;
};

class IdlePrefetch {
 public:
  // Fetches a few more lines. It starts again when `next` is another.
  INLINE void step(const Stretch* next, int thread, int threads) {
    constexpr i64 kMostBytes = 384 << 10;  // the second-level cache holds these
    constexpr i64 kStepBytes = 8 * kLine;
    if (!next) return;
    if (next != stretch_) {
      stretch_ = next;
      at_ = next->bytes * thread / threads;
      end_ = at_ + std::min(next->bytes / threads, kMostBytes);
    }
    if (at_ >= end_) return;
    prefetch_bytes(next->data, at_, kStepBytes);
    at_ += kStepBytes;
  }

 private:
  const Stretch* stretch_ = nullptr;
  i64 at_ = 0;
  i64 end_ = 0;
};
