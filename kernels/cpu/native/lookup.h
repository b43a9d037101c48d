// Rows picked by index.
#pragma once

#include "team.h"

struct Embed {
  Weight table;
  Indices ids;
  Floats out;
  double scale;
  i64 offset, accumulate;

  i64 work() const { return 4 * out.size[0] * out.size[1]; }

  void run(Team& team) const {
    team.share(out.size[0], [&](i64 row) {
      const i64 id = checked("token", ids[row] + offset, 0, table.rows);
      with_type(table.type, [&](auto type) { copy_row<decltype(type)>(id, out.at(row)); });
    });
  }

  template <class T>
  void copy_row(i64 id, float* to) const {
    constexpr int kRun = std::is_same_v<T, BFloat16> ? 2 : 1;  // adjacent columns of one row
    const T* from = reinterpret_cast<const T*>(table.panel(0, id / kPanel)) + id % kPanel * kRun;
    for_vectors(table.columns, [&](i64 i, auto lanes) {
      T picked[kLanes] = {};
      for (int j = 0; j < lanes; j++) picked[j] = from[(i + j - j % kRun) * kPanel + j % kRun];
      const Vec value = load(picked) * float(scale);
      store(to + i, accumulate ? load(to + i, lanes) + value : value, lanes);
    });
  }
};

struct Gather {
  Floats x;
  Indices rows;
  Floats out;

  i64 work() const { return out.size[0] * out.size[1] / 2; }

  void run(Team& team) const {
    team.share(out.size[0], [&](i64 row) {
      convert(out.at(row), x.at(checked("row", rows[row], 0, x.size[0])), out.size[1]);
    });
  }
};
