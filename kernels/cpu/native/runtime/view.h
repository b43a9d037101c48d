// Tensors as the kernels see them, and checks of the indices that they hold.
#pragma once

#include "../simd/simd.h"

// Shapes are checked when an operation is built. Indices are data, so they are checked on use.
struct BadIndex {
  const char* what;
  i64 value;
  i64 low;
  i64 high;
};

INLINE i64 checked(const char* what, i64 value, i64 low, i64 high) {
  if (value < low || value >= high) throw BadIndex{what, value, low, high};
  return value;
}

// A tensor of up to four axes, the last of them dense. An absent one has no data.
// `Records.view` in records.py packs it.
template <class T>
struct View {
  T* data;
  i64 size[4];
  i64 stride[4];

  explicit operator bool() const { return data != nullptr; }
  auto& operator[](i64 i) const { return data[i]; }
  T* at(i64 a, i64 b = 0, i64 c = 0) const { return data + a * stride[0] + b * stride[1] + c * stride[2]; }
  T* at_or_null(i64 a, i64 b = 0) const { return data ? at(a, b) : nullptr; }
};

using Floats = View<float>;
using Indices = View<std::int32_t>;
using Pair = double[2];

struct Range {
  i64 begin;
  i64 end;

  i64 size() const { return end - begin; }
};
