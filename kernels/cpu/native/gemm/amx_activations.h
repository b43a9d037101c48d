// The activations of an AMX matmul: rounding its input into tiles, and writing its output.
#pragma once

#include "../runtime/thread_pool.h"
#include "../simd/amx.h"
#include "plan.h"

// The input rows of every job, as left tiles. A second plane holds what rounding took from the first.
class AmxInputs {
 public:
  AmxInputs(const Matmul& matmul, int planes, ThreadPool& pool)
      : steps(ceil_div(matmul.weight.columns, kAmxDepth)), pitch(steps | 1), starts_{0} {
    for (const Job& job : matmul.jobs)
      starts_.push_back(starts_.back() + ceil_div(job.rows.size(), kAmxRows));
    plane_tiles = starts_.back() * pitch;
    bytes = planes * plane_tiles * sizeof(AmxTile);
    tiles_ = reinterpret_cast<AmxTile*>(pool.shared_scratch(bytes / sizeof(float)));
    pool.parallel_for_ranges(starts_.back() * kAmxRows, [&](i64 begin, i64 end) {
      for (i64 i = begin; i < end; i++) round_row(matmul, i / kAmxRows, i % kAmxRows, planes);
    });
  }

  // Those of one pass of a job, from a step on.
  AmxOperand at(i64 job, i64 pass, i64 step) const {
    return {tiles_ + (starts_[job] + 2 * pass) * pitch + step, pitch};
  }

  const i64 steps;  // tiles along a row
  const i64 pitch;  // from one band to the next: odd, so that the bands fall in different cache sets
  i64 plane_tiles;
  i64 bytes;

 private:
  // Rows past a job's last are left as they are: their sums are dropped.
  void round_row(const Matmul& matmul, i64 band, i64 index, int planes) {
    const i64 number = std::upper_bound(starts_.begin(), starts_.end(), band) - starts_.begin() - 1;
    const Job& job = matmul.jobs[number];
    const i64 row = job.rows.begin + (band - starts_[number]) * kAmxRows + index;
    if (row >= job.rows.end) return;
    const float* from = matmul.x.at(matmul.sources ? matmul.sources[row] : row, job.group);
    AmxTile* to = tiles_ + band * pitch;
    for (i64 left = matmul.weight.columns; left > 0; left -= kAmxDepth, from += kAmxDepth, to++) {
      const auto [first, second] = load_two(from, left);
      to->rows[index] = to_bfloat16(first, second);
      if (planes == 2)
        to[plane_tiles].rows[index] = to_bfloat16(rounding_error(first), rounding_error(second));
    }
  }

  std::vector<i64> starts_;  // [jobs + 1]: each job's first band of 16 rows
  AmxTile* tiles_;
};

// Writes the finished sums of one pass during the next, a few rows at each step. Written all at once,
// they would leave the tiles idle while memory takes them.
class AmxOutput {
 public:
  // An output that the caches cannot hold goes past them, which spares reading each line before it is
  // written.
  AmxOutput(const Matmul& matmul, int threads)
      : matmul_(matmul),
        stride_(matmul.out.stride[0]),
        large_(matmul.out.size[0] * stride_ * i64(sizeof(float)) > threads * cache_bytes() / 2) {}

  // Everything taken before must have been written. `sums` must last until the next pass stores its own.
  void take(const Job& job, Range rows, i64 column, const float* sums) {
    width_ = std::min<i64>(kAmxSide, matmul_.weight.rows - column);
    bias_ = matmul_.bias ? load_two(matmul_.bias.at(job.matrix) + column, width_) : std::pair<Vec, Vec>{};
    rows_ = rows;
    sums_ = sums;
    to_ = matmul_.out.at(rows.begin, job.group) + column;
    const bool aligned = reinterpret_cast<std::uintptr_t>(to_) % kLine == 0 && stride_ % kLanes == 0;
    streams_ = large_ && aligned && width_ == kAmxSide;
  }

  INLINE void write(i64 count) {
    for (; count > 0 && rows_.size() > 0; count--, rows_.begin++, sums_ += kAmxSide, to_ += stride_) {
      const float scale = matmul_.scales ? matmul_.scales[rows_.begin] : 1;
      const Vec values[2] = {load(sums_) * scale + bias_.first, load(sums_ + kLanes) * scale + bias_.second};
      if (streams_) {
        _mm512_stream_ps(to_, values[0]);
        _mm512_stream_ps(to_ + kLanes, values[1]);
      } else {
        prefetch_bytes(to_, 2 * kLine, 2 * kLine);  // where the next two panels will write
        _mm512_mask_storeu_ps(to_, mask(), values[0]);
        _mm512_mask_storeu_ps(to_ + kLanes, mask() >> kLanes, values[1]);
      }
    }
  }

  void finish() {
    write(kAmxSide);
    if (large_) _mm_sfence();  // a barrier alone does not order stores that go past the caches
  }

 private:
  INLINE std::uint32_t mask() const { return (i64(1) << width_) - 1; }

  const Matmul& matmul_;
  const i64 stride_;
  const bool large_;
  Range rows_{};  // those still to write
  const float* sums_ = nullptr;
  float* to_ = nullptr;
  i64 width_ = 0;
  std::pair<Vec, Vec> bias_;
  bool streams_ = false;
};
