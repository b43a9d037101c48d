// Rows picked by index.
#pragma once

#include "../gemm/packed.h"
#include "../runtime/thread_pool.h"

struct Embed : EmbedFields {
  i64 work() const { return 4 * out.size[0] * out.size[1]; }

  void run(ThreadPool& pool) const {
    pool.parallel_for(out.size[0], [&](i64 row) {
      const i64 id = checked("token", ids[row] + offset, 0, table.rows);
      if (is_packed(table)) return decode_row(id, out.at(row), pool);
      with_type(table.type, [&](auto type) { copy_row<decltype(type)>(id, out.at(row)); });
    });
  }

  template <class T>
  void copy_row(i64 id, float* to) const {
    constexpr int kRun = std::is_same_v<T, BFloat16> ? 2 : 1;  // adjacent columns of one row
    const T* from = reinterpret_cast<const T*>(panel_at(table, 0, id / kPanel)) + id % kPanel * kRun;
    for_vectors(table.columns, [&](i64 i, auto lanes) {
      T picked[kLanes] = {};
      for (int j = 0; j < lanes; j++) picked[j] = from[(i + j - j % kRun) * kPanel + j % kRun];
      put(to + i, load(picked), lanes);
    });
  }

  // The other rows of its panel are decoded too, since they lie in the other lanes of the same vectors.
  void decode_row(i64 id, float* to, ThreadPool& pool) const {
    float* values = pool.own_scratch(kCodeBlock * kPanel + factor_floats(table));
    float* factors = values + kCodeBlock * kPanel;
    const char* panel = panel_at(table, 0, id / kPanel);
    read_factors(table, panel, {0, table.columns}, factors);
    for (i64 first = 0; first < table.columns; first += kCodeBlock) {
      decode_panel(table, panel, factors, {first, first + kCodeBlock}, values);
      for_vectors(std::min<i64>(kCodeBlock, table.columns - first), [&](i64 i, auto lanes) {
        float picked[kLanes] = {};
        for (int j = 0; j < lanes; j++) picked[j] = values[(i + j) * kPanel + id % kPanel];
        put(to + first + i, load(picked), lanes);
      });
    }
  }

  INLINE void put(float* to, Vec value, int lanes) const {
    value *= float(scale);
    store(to, accumulate ? load(to, lanes) + value : value, lanes);
  }
};

struct Reorder : ReorderFields {
  i64 work() const { return 2 * out.size[0] * out.size[1]; }

  void run(ThreadPool& pool) const {
    pool.parallel_for(out.size[0], [&](i64 row) {
      const float* from = x.at(row);
      float* to = out.at(row);
      for (i64 i = 0; i < out.size[1]; i++) to[i] = from[checked("column", columns[i], 0, x.size[1])];
    });
  }
};

struct Gather : GatherFields {
  i64 work() const { return out.size[0] * out.size[1] / 2; }

  void run(ThreadPool& pool) const {
    pool.parallel_for(out.size[0], [&](i64 row) {
      convert(out.at(row), x.at(checked("row", rows[row], 0, x.size[0])), out.size[1]);
    });
  }
};
