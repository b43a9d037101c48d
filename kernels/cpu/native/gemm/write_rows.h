// Copying rows of a weight into panels, at load and whenever an expert is fetched.
#pragma once

#include "../runtime/operands.h"
#include "../simd/transpose.h"

// panels[row / kPanel, i, row % kPanel] = from[row - first, i], for `rows` rows of `length` elements.
template <class T>
void write_rows(T* panels, i64 first, i64 rows, i64 length, const T* from) {
  for (i64 row = first, height; row < first + rows; row += height, from += height * length) {
    T* to = panels + row / kPanel * kPanel * length + row % kPanel;
    height = std::min(kPanel - row % kPanel, first + rows - row);
    i64 i = 0;
    for (; sizeof(T) == 4 && height == kPanel && i + kLanes <= length; i += kLanes) {
      for (int lane = 0; lane < kPanel; lane += kLanes) {
        Bits square[kLanes];
        UNROLLED_FOR (int j = 0; j < kLanes; j++) square[j] = read<Bits>(from + (lane + j) * length + i);
        transpose(square);
        UNROLLED_FOR (int j = 0; j < kLanes; j++) {
          prefetch(to,
                   ((i + j) * kPanel + lane) * sizeof(T) + 2048);  // a store must first load its cache line
          write(to + (i + j) * kPanel + lane, square[j]);
        }
      }
    }
    for (; i < length; i++)
      for (i64 j = 0; j < height; j++) to[i * kPanel + j] = from[j * length + i];
  }
}

// Elements are of `bytes` bytes, 2 or 4.
EXPORT void specloom_write_rows(void* panels, i64 first, i64 rows, i64 length, const void* from, i64 bytes) {
  using std::uint16_t, std::uint32_t;
  if (bytes == 2)
    write_rows(static_cast<uint16_t*>(panels), first, rows, length, static_cast<const uint16_t*>(from));
  else
    write_rows(static_cast<uint32_t*>(panels), first, rows, length, static_cast<const uint32_t*>(from));
}
