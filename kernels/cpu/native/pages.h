// Finding a position in a sequence's pages, and writing there.
#pragma once

#include "team.h"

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
    Vec sizes{}, poison{};  // a maximum would pass over a NaN, which must reach the logits
    for_vectors(width, [&](i64 i, auto lanes) INLINED {
      const Vec x = load(from + i, lanes);
      sizes = at_least(sizes, at_least(x, -x));
      poison += x * 0.0f;
    });
    const float step = lane_max(sizes) / 127 + lane_sum(poison), divisor = *scale = step == 0 ? 1 : step;
    for_vectors(width,
                [&](i64 i, auto lanes) INLINED { store(data + i, load(from + i, lanes) / divisor, lanes); });
  }
};

struct Pages {
  View<void> view;  // [pages, heads, kPageSize, width]
  Type type;
  Floats scales;  // [pages, heads, kPageSize]; with them the pages are int8, whatever `type` says

  i64 heads() const { return view.size[1]; }
  i64 width() const { return view.size[3]; }

  // body(T()), where T is the C++ type of an entry.
  template <class Body>
  INLINE void with_entry_type(Body body) const {
    scales ? body(std::int8_t()) : with_type(type, body);
  }

  template <class T>
  INLINE Entry<T> at(const Indices& table, i64 sequence, i64 head, i64 position) const {
    checked("position", position, 0, table.size[1] * kPageSize);
    const i64 page = checked("page", table.at(sequence)[position / kPageSize], 0, view.size[0]);
    const i64 offset = position % kPageSize;
    return {
        static_cast<T*>(view.data) + page * view.stride[0] + head * view.stride[1] + offset * view.stride[2],
        kScaled<T> ? scales.at(page, head, offset) : nullptr};
  }
};

struct WritePages {
  Batch batch;
  Indices table;
  Floats x;
  Pages pages;

  i64 work() const { return x.size[0] * x.size[1] * x.size[2]; }

  void run(Team& team) const {
    team.share(batch.rows, [&](i64 row) {
      const i64 sequence = checked("sequence", batch.sequence_of[row], 0, batch.sequences);
      pages.with_entry_type([&](auto type) {
        for (i64 head = 0; head < pages.heads(); head++)
          pages.at<decltype(type)>(table, sequence, head, batch.positions[row])
              .set(x.at(row, head), pages.width());
      });
    });
  }
};
