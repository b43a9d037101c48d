// A matmul with each matrix of a stack, which is usually a stack of one.
#pragma once

#include "../gemm/matmul.h"

struct Linear : LinearFields {
  i64 work() const { return weight.count * matmul_work(weight, x.size[0]); }

  Stretch weights() const {
    const i64 bytes = weight.count * panel_count(weight) * weight.panel_bytes;
    if (x.size[0] > 1) return {weight.data, bytes, 1, bytes};
    return {weight.data, bytes, kStreams, kMostStreamPanels * weight.panel_bytes};
  }

  void run(ThreadPool& pool) const {
    if (const i64 parts = parts_of_columns(pool.threads); parts > 1) return run_in_parts(parts, pool);
    Matmul matmul{x, weight, bias, out};
    for (i64 matrix = 0; matrix < weight.count; matrix++) matmul.add(matrix, {0, x.size[0]}, matrix);
    multiply(matmul, x.size[0], pool);
  }

  // With few rows and more threads than tiles, the columns are divided too.
  i64 parts_of_columns(int threads) const {
    if (weight.count != 1 || x.size[0] > kMostRowsForCostlyCodes || !weight.rows) return 1;
    const i64 tiles = ceil_div(panel_count(weight), vectors_for(1, 0) / kLanePanels);
    return std::min(threads / tiles, weight.columns / kColumnsToDivide);
  }

  void run_in_parts(i64 parts, ThreadPool& pool) const {
    const i64 rows = x.size[0];
    const i64 width = weight.rows;
    const i64 units = ceil_div(weight.columns, kColumnsToDivide);
    const Floats partial{pool.outer_scratch(parts * rows * width), {parts * rows, 1, width}, {width, 0, 1}};
    Matmul matmul{x, weight, {}, partial};
    std::vector<i64> sources(parts * rows);
    for (i64 row = 0; row < parts * rows; row++) sources[row] = row % rows;
    matmul.sources = sources.data();
    const auto edge = [&](i64 part) { return std::min(weight.columns, units * part / parts * kColumnsToDivide); };
    for (i64 part = 0; part < parts; part++)
      matmul.jobs.push_back({0, {part * rows, (part + 1) * rows}, 0, {edge(part), edge(part + 1)}});
    multiply(matmul, rows, pool);
    for (i64 row = 0; row < rows; row++) {
      for_vectors(width, [&](i64 i, auto lanes) INLINED {
        Vec sum = bias ? load(bias.data + i, lanes) : Vec{};
        for (i64 part = 0; part < parts; part++) sum += load(partial.at(part * rows + row) + i, lanes);
        store(out.at(row) + i, sum, lanes);
      });
    }
  }
};
