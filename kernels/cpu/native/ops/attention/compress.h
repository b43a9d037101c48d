// Pooling each block of tokens into one key, and the pages that hold such keys.
#pragma once

#include "attention.h"

struct Compress : CompressFields {
  i64 block() const { return bias.size[0]; }
  i64 series() const { return bias.size[1]; }
  bool ends_block(i64 row) const { return (batch.positions[row] + 1) % block() == 0; }

  i64 work() const {
    i64 tokens = batch.rows;
    for (i64 row = 0; row < batch.rows; row++) tokens += ends_block(row) * 2 * series() * block();
    return tokens * out.size[1];
  }

  void run(ThreadPool& pool) const {
    pool.parallel_for_dynamic(batch.rows, [&](i64 row) {
      std::fill_n(out.at(row), out.size[1], 0.0f);
      if (!ends_block(row)) return;
      float* scratch = pool.own_scratch(4 * out.size[1]);
      with_entry_type(pages, [&](auto type) { pool_block<decltype(type)>(row, scratch); });
    });
  }

  // An online softmax for each channel, so each token is read once.
  template <class T>
  void pool_block(i64 row, float* scratch) const {
    const i64 width = out.size[1];
    const i64 sequence = checked("sequence", batch.sequence_of[row], 0, batch.sequences);
    const i64 last = batch.positions[row];
    const i64 first = last + 1 - series() * block();
    float* const sums = out.at(row);
    float* const values = scratch;
    float* const gates = values + width;
    float* const peaks = gates + width;
    float* const totals = peaks + width;
    std::fill_n(peaks, width, kLowest);
    std::fill_n(totals, width, 0.0f);
    for (i64 position = std::max<i64>(0, first); position <= last; position++) {
      const i64 own = (position - first) / block();
      const float* shifts = bias.at(position % block(), own);
      entry_at<T>(pages, table, sequence, own, position).get(values, width);
      entry_at<T>(pages, table, sequence, series() + own, position).get(gates, width);
      for_vectors(width, [&](i64 i, auto lanes) INLINED {
        const Vec gate = load(gates + i, lanes) + load(shifts + i, lanes);
        const Vec before = load(peaks + i, lanes);
        const Vec peak = at_least(before, gate);
        const Vec kept = exp(before - peak);
        const Vec term = exp(gate - peak);
        store(peaks + i, peak, lanes);
        store(totals + i, multiply_add(load(totals + i, lanes), kept, term), lanes);
        store(sums + i, multiply_add(load(sums + i, lanes), kept, term * load(values + i, lanes)), lanes);
      });
    }
    for_vectors(width, [&](i64 i, auto lanes) INLINED {
      store(sums + i, load(sums + i, lanes) / load(totals + i, lanes), lanes);
    });
  }
};

struct WriteBlocks : WriteBlocksFields {
  i64 work() const { return x.size[0] * x.size[1] / block; }

  void run(ThreadPool& pool) const {
    pool.parallel_for(batch.rows, [&](i64 row) {
      const i64 position = batch.positions[row];
      if ((position + 1) % block) return;
      const i64 sequence = checked("sequence", batch.sequence_of[row], 0, batch.sequences);
      with_entry_type(pages, [&](auto type) {
        entry_at<decltype(type)>(pages, table, sequence, 0, position).set(x.at(row), x.size[1]);
      });
    });
  }
};
