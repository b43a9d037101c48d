// Forming keys and values from a cache of latent vectors. A task is one head, and a stretch of the context.
#pragma once

#include "../../gemm/matmul.h"
#include "kv_cache.h"

// Where a weight that is not quantised has one of its values, in elements of T. panels.py describes the
// layout.
template <class T>
INLINE i64 place_in_panels(i64 row, i64 column, i64 panel_bytes) {
  constexpr int kTogether = std::is_same_v<T, BFloat16> ? 2 : 1;
  const i64 panel = row / kPanel * (panel_bytes / sizeof(T));
  return panel + (column / kTogether * kPanel + row % kPanel) * kTogether + column % kTogether;
}

struct ExpandPages : ExpandPagesFields {
  static constexpr i64 kRows = 128;  // positions in one matmul

  i64 length() const {
    const i64 last = checked("last row", rows_of(batch, 0).end - 1, 0, batch.rows);
    return checked("position", batch.positions[last], 0, keys.view.size[0] * kPageSize) + 1;
  }

  i64 work() const { return heads_of(keys) * (matmul_work(k, length()) + matmul_work(v, length())); }

  void run(ThreadPool& pool) const {
    const i64 heads = heads_of(keys);
    const i64 stretch = round_up(ceil_div(length(), ceil_div(2 * pool.threads, heads)), kRows);
    const i64 stretches = ceil_div(length(), stretch);
    ThreadPool alone = pool.nested();
    pool.parallel_for_dynamic(heads * stretches, [&](i64 task) {
      const i64 first = task % stretches * stretch;
      expand(task / stretches, {first, std::min(length(), first + stretch)}, pool, alone);
    });
  }

  void expand(i64 head, Range positions, ThreadPool& pool, ThreadPool& alone) const {
    const Weight key_weight = transposed_k(first_head + head, pool);
    const i64 entry_width = width_of(pages);
    const i64 key_width = width_of(keys);
    const i64 value_width = width_of(values);
    float* const entries = pool.own_scratch(kRows * (entry_width + key_width + value_width));
    float* const own_keys = entries + kRows * entry_width;
    float* const own_values = own_keys + kRows * key_width;
    for (i64 first = positions.begin; first < positions.end; first += kRows) {
      const i64 rows = std::min(kRows, positions.end - first);
      for (i64 row = 0; row < rows; row++) {
        float* entry = entries + row * entry_width;
        with_entry_type(pages, [&](auto type) {
          entry_at<decltype(type)>(pages, table, 0, 0, first + row).get(entry, entry_width);
        });
        convert(own_keys + row * key_width + k.columns, entry + k.rows, entry_width - k.rows);
      }
      const auto project = [&](const Weight& weight, i64 matrix, float* out, i64 width) {
        const Floats x{entries, {rows, 1, k.rows}, {entry_width, 0, 1}};
        Matmul matmul{x, weight, {}, {out, {rows, 1, weight.rows}, {width, 0, 1}}};
        matmul.add(matrix, {0, rows}, 0);
        matmul.from_cache = true;
        multiply(matmul, rows, alone);
      };
      project(key_weight, 0, own_keys, key_width);
      project(v, first_head + head, own_values, value_width);
      put(keys, head, {first, first + rows}, own_keys);
      put(values, head, {first, first + rows}, own_values);
    }
  }

  // Decoding multiplies by k the other way, and that is how it is stored.
  Weight transposed_k(i64 matrix, ThreadPool& pool) const {
    Weight turned = k;
    turned.count = 1;
    std::swap(turned.rows, turned.columns);
    with_type(k.type, [&](auto type) {
      using T = decltype(type);
      turned.panel_bytes = round_up(turned.columns, 2) * kPanel * sizeof(T);
      const i64 floats = panel_count(turned) * turned.panel_bytes / sizeof(float);
      char* const data = reinterpret_cast<char*>(pool.spare_scratch(floats));
      std::memset(data, 0, floats * sizeof(float));
      const char* const from = panel_at(k, matrix, 0);
      for (i64 row = 0; row < k.rows; row++) {
        for (i64 column = 0; column < k.columns; column++) {
          std::memcpy(data + place_in_panels<T>(column, row, turned.panel_bytes) * sizeof(T),
                      from + place_in_panels<T>(row, column, k.panel_bytes) * sizeof(T), sizeof(T));
        }
      }
      turned.data = data;
    });
    return turned;
  }

  static void put(const KvPages& to, i64 head, Range positions, const float* rows) {
    const View<void>& view = to.view;
    with_type(to.type, [&](auto type) {
      for (i64 at = positions.begin; at < positions.end; at++, rows += width_of(to)) {
        const i64 place =
            at / kPageSize * view.stride[0] + head * view.stride[1] + at % kPageSize * view.stride[2];
        convert(static_cast<decltype(type)*>(view.data) + place, rows, width_of(to));
      }
    });
  }
};
