// Finding a position in a sequence's pages, and writing there.
#pragma once

#include "team.h"

struct Pages {
  View<void> view;  // [pages, heads, kPageSize, width]
  Type type;

  i64 heads() const { return view.size[1]; }
  i64 width() const { return view.size[3]; }

  template <class T>
  INLINE T* at(const Indices& table, i64 sequence, i64 head, i64 position) const {
    checked("position", position, 0, table.size[1] * kPageSize);
    const i64 page = checked("page", table.at(sequence)[position / kPageSize], 0, view.size[0]);
    return static_cast<T*>(view.data) + page * view.stride[0] + head * view.stride[1] +
           position % kPageSize * view.stride[2];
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
      with_type(pages.type, [&](auto type) {
        for (i64 head = 0; head < pages.heads(); head++)
          convert(pages.at<decltype(type)>(table, sequence, head, batch.positions[row]), x.at(row, head),
                  pages.width());
      });
    });
  }
};
