// The paged KV cache: finding a sequence's position in it, and writing there.
#pragma once

#include "../../runtime/row_wise.h"

template <class T>
constexpr bool kScaled = std::is_same_v<T, std::int8_t>;

// One head's vector at one position.
template <class T>
struct Entry {
  T* data;
  float* scale;

  INLINE void get(float* to, i64 width) const {
    const float factor = kScaled<T> ? *scale : 1;
    for_vectors(width,
                [&](i64 i, auto lanes) INLINED { store(to + i, load(data + i, lanes) * factor, lanes); });
  }

  INLINE void set(const float* from, i64 width) const {
    if constexpr (!kScaled<T>) return convert(data, from, width);
    Vec sizes{};
    // The maximum ignores a NaN, which must reach the logits. This sum is 0, or NaN if a value is not finite.
    Vec poison{};
    for_vectors(width, [&](i64 i, auto lanes) INLINED {
      const Vec x = load(from + i, lanes);
      sizes = at_least(sizes, at_least(x, -x));
      poison += x * 0.0f;
    });
    const float step = lane_max(sizes) / 127 + lane_sum(poison);
    const float divisor = step == 0 ? 1 : step;
    *scale = divisor;
    for_vectors(width,
                [&](i64 i, auto lanes) INLINED { store(data + i, load(from + i, lanes) / divisor, lanes); });
  }
};

inline i64 heads_of(const KvPages& pages) { return pages.view.size[1]; }
inline i64 width_of(const KvPages& pages) { return pages.view.size[3]; }

// Calls body(T()), where T is the C++ type of the pages' elements.
template <class Body>
INLINE void with_entry_type(const KvPages& pages, Body body) {
  pages.scales ? body(std::int8_t()) : with_type(pages.type, body);
}

template <class T>
INLINE Entry<T> entry_at(const KvPages& pages, const Indices& table, i64 sequence, i64 head, i64 position) {
  const View<void>& view = pages.view;
  checked("position", position, 0, table.size[1] * kPageSize);
  const i64 page = checked("page", table.at(sequence)[position / kPageSize], 0, view.size[0]);
  const i64 offset = position % kPageSize * view.size[2] / kPageSize;  // a page of pooled keys is shallower
  return {
      static_cast<T*>(view.data) + page * view.stride[0] + head * view.stride[1] + offset * view.stride[2],
      kScaled<T> ? pages.scales.at(page, head, offset) : nullptr};
}

struct WritePages : WritePagesFields {
  i64 work() const { return x.size[0] * x.size[1] * x.size[2]; }

  Touched touched() const { return {nullptr, {&x, nullptr}}; }

  void run_row(i64 row, ThreadPool&) const {
    const i64 sequence = checked("sequence", batch.sequence_of[row], 0, batch.sequences);
    with_entry_type(pages, [&](auto type) {
      for (i64 head = 0; head < heads_of(pages); head++)
        entry_at<decltype(type)>(pages, table, sequence, head, batch.positions[row])
            .set(x.at(row, head), width_of(pages));
    });
  }
};
