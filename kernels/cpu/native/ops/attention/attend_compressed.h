// Attention over a window of tokens and the keys of blocks. Each row has keys of its own, which all its heads
// read. So a lane is a head, and a key is converted once for the row.
#pragma once

#include "attention_prefill.h"

struct AttendCompressed : AttendCompressedFields {
  // The online softmax of a strip of heads over some of a row's keys.
  struct Softmax {
    float* peaks;   // [kStrip]
    float* totals;  // [kStrip]
    float* sums;    // [width, kStrip]
  };

  i64 heads() const { return q.size[1]; }
  i64 width() const { return q.size[2]; }
  i64 strips() const { return ceil_div(heads(), kStrip); }
  i64 state_size() const {
    return strips() * (width() + 2) * kStrip;
  }  // of the softmaxes of all a row's heads

  Softmax softmax_at(float* state, i64 strip) const {
    float* own = state + strip * (width() + 2) * kStrip;
    return {own, own + kStrip, own + 2 * kStrip};
  }

  // A row's candidates are numbered: first the tokens in its window, then its blocks.
  i64 length(i64 row) const {
    return checked("position", batch.positions[row], 0, table.size[1] * kPageSize) + 1;
  }
  i64 recent(i64 row) const { return std::min(window, length(row)); }
  i64 candidates(i64 row) const { return recent(row) + (chosen ? chosen.size[1] : length(row) / block); }

  i64 work() const {
    i64 seen = 0;
    for (i64 row = 0; row < batch.rows; row++) seen += candidates(row) + 16;
    return seen * heads() * width() / 4;
  }

  void run(ThreadPool& pool) const {
    // With fewer rows than threads, each row's keys are divided too, and the parts merged.
    const i64 parts = batch.rows > 0 && batch.rows < pool.threads ? ceil_div(pool.threads, batch.rows) : 1;
    float* states = parts > 1 ? pool.shared_scratch(batch.rows * parts * state_size()) : nullptr;
    pool.parallel_for_dynamic(batch.rows * parts, [&](i64 task) {
      const i64 row = task / parts;
      const i64 part = task % parts;
      const i64 count = candidates(row);
      float* scratch = pool.own_scratch((strips() * kStrip + kKeyBlock) * width() + kKeyBlock * kStrip);
      float* state = states ? states + task * state_size() : pool.spare_scratch(state_size());
      attend(row, {count * part / parts, count * (part + 1) / parts}, state, scratch);
      if (states) return;
      for (i64 head = 0; head < heads(); head += kLanes) finish(row, head, state, 1);
    });
    if (!states) return;
    const i64 vectors = ceil_div(heads(), kLanes);
    pool.parallel_for(batch.rows * vectors, [&](i64 task) {
      const i64 row = task / vectors;
      finish(row, task % vectors * kLanes, states + row * parts * state_size(), parts);
    });
  }

  void attend(i64 row, Range range, float* state, float* scratch) const {
    float* const queries = scratch;                                 // [strips, width, kStrip]
    float* const gathered = queries + strips() * width() * kStrip;  // [kKeyBlock, width]
    float* const terms = gathered + kKeyBlock * width();            // [kKeyBlock, kStrip]
    transpose_queries(row, queries);
    std::fill_n(state, state_size(), 0.0f);
    for (i64 strip = 0; strip < strips(); strip++)
      std::fill_n(softmax_at(state, strip).peaks, kStrip, kLowest);
    for (i64 first = range.begin; first < range.end; first += kKeyBlock) {
      const Range some{first, std::min(range.end, first + kKeyBlock)};
      i64 count = 0;
      with_entry_type(keys, [&](auto type) { count = gather<decltype(type)>(row, some, gathered); });
      for (i64 strip = 0; count && strip < strips(); strip++)
        add_keys(queries + strip * width() * kStrip, gathered, count, terms, softmax_at(state, strip));
    }
  }

  void transpose_queries(i64 row, float* queries) const {
    for (i64 head = 0; head < strips() * kStrip; head += kLanes) {
      float* to = queries + head / kStrip * width() * kStrip + head % kStrip;
      for_vectors(width(), [&](i64 i, auto lanes) INLINED {
        Bits square[kLanes];
        UNROLLED_FOR (int j = 0; j < kLanes; j++)
          square[j] = head + j < heads() ? read<Bits>(q.at(row, head + j) + i, lanes) : Bits{};
        transpose(square);
        UNROLLED_FOR (int j = 0; j < kLanes; j++)
          if (j < lanes) write(to + (i + j) * kStrip, square[j]);
      });
    }
  }

  // Copies those of these candidates that the row sees, as float32. Returns how many there are.
  template <class T>
  i64 gather(i64 row, Range range, float* gathered) const {
    const i64 sequence = checked("sequence", batch.sequence_of[row], 0, batch.sequences);
    const i64 end = length(row);
    const i64 tokens = recent(row);
    Entry<T> found[kKeyBlock];
    i64 count = 0;
    for (i64 i = range.begin; i < range.end; i++) {
      if (i < tokens) {
        found[count++] = entry_at<T>(keys, table, sequence, 0, end - tokens + i);
        continue;
      }
      const i64 number = chosen ? chosen.at(row)[i - tokens] : i - tokens;
      if (number < 0 || number >= end / block) continue;
      found[count] = entry_at<T>(pages, block_table, sequence, 0, (number + 1) * block - 1);
      prefetch(found[count++].data, 0);  // they are scattered, so the hardware cannot foresee them
    }
    for (i64 j = 0; j < count; j++) found[j].get(gathered + j * width(), width());
    return count;
  }

  void add_keys(const float* queries, const float* gathered, i64 count, float* terms, Softmax softmax) const {
    for (i64 j = 0; j < count; j += kTileRows) {
      with_constant<kTileRows>(count - j, [&](auto rows) {
        multiply_strip<rows()>(gathered + j * width(), width(), Int<1>(), queries, width(), nullptr,
                               terms + j * kStrip);
      });
    }
    float rescales[kStrip];
    for (int lane = 0; lane < kStrip; lane += kLanes) {
      const Vec before = load(softmax.peaks + lane);
      Vec peaks = before;
      Vec total{};
      for (i64 j = 0; j < count; j++) {
        const Vec scores = load(terms + j * kStrip + lane) * float(scale);
        store(terms + j * kStrip + lane, scores);
        peaks = at_least(peaks, scores);
      }
      for (i64 j = 0; j < count; j++) {
        const Vec term = exp(load(terms + j * kStrip + lane) - peaks);
        store(terms + j * kStrip + lane, term);
        total += term;
      }
      const Vec rescale = exp(before - peaks);
      store(rescales + lane, rescale);
      store(softmax.peaks + lane, peaks);
      store(softmax.totals + lane, multiply_add(load(softmax.totals + lane), rescale, total));
    }
    for (i64 i = 0; i < width(); i += kTileRows) {
      with_constant<kTileRows>(width() - i, [&](auto rows) {
        multiply_strip<rows()>(gathered + i, Int<1>(), width(), terms, count, rescales,
                               softmax.sums + i * kStrip);
      });
    }
  }

  // Merges the parts of one vector of heads, and writes their output.
  void finish(i64 row, i64 head, float* states, i64 parts) const {
    const int count = std::min<i64>(kLanes, heads() - head);
    const i64 lane = head % kStrip;
    const auto part = [&](i64 p) { return softmax_at(states + p * state_size(), head / kStrip); };
    const Vec sink = sinks ? load(sinks.data + head, count) : splat(-kInfinity);
    Vec peak = sink;
    for (i64 p = 0; p < parts; p++) peak = at_least(peak, load(part(p).peaks + lane));
    Vec total = exp(sink - peak);
    for (i64 p = 0; p < parts; p++) {
      const Vec kept = exp(load(part(p).peaks + lane) - peak);
      store(part(p).peaks + lane, kept);  // the peak has served its purpose
      total = multiply_add(load(part(p).totals + lane), kept, total);
    }
    const Vec inverse = 1.0f / total;
    for_vectors(width(), [&](i64 i, auto lanes) INLINED {
      Bits square[kLanes] = {};
      for (int j = 0; j < lanes; j++) {
        Vec sum{};
        for (i64 p = 0; p < parts; p++)
          sum = multiply_add(load(part(p).sums + (i + j) * kStrip + lane), load(part(p).peaks + lane), sum);
        square[j] = Bits(sum * inverse);
      }
      transpose(square);
      for (int j = 0; j < count; j++) write(out.at(row, head + j) + i, square[j], lanes);
    });
  }
};
