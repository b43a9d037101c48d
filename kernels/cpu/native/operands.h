// What operations are made of. Every field is eight bytes, in the order that records.py packs them.
#pragma once

#include "simd.h"

// Shapes are checked when an operation is built. Indices are data, so they are checked on use.
struct BadIndex {
  const char* what;
  i64 value, low, high;
};

INLINE i64 checked(const char* what, i64 value, i64 low, i64 high) {
  if (value < low || value >= high) throw BadIndex{what, value, low, high};
  return value;
}

constexpr i64 kNone = -1;  // in place of a page or a slot
constexpr i64 kPageSize = 16;

// A tensor of up to four axes, the last of them dense. An absent one has no data.
template <class T>
struct View {
  T* data;
  i64 size[4], stride[4];

  explicit operator bool() const { return data != nullptr; }
  auto& operator[](i64 i) const { return data[i]; }
  T* at(i64 a, i64 b = 0, i64 c = 0) const { return data + a * stride[0] + b * stride[1] + c * stride[2]; }
  T* at_or_null(i64 a, i64 b = 0) const { return data ? at(a, b) : nullptr; }
};

using Floats = View<float>;
using Indices = View<std::int32_t>;

enum class Type : i64 { kFloat32, kBFloat16, kFloat16 };

// body(T()), where T is the C++ type of `type`.
template <class Body>
INLINE void with_type(Type type, Body body) {
  switch (type) {
    case Type::kFloat32:
      return body(float());
    case Type::kBFloat16:
      return body(BFloat16());
    case Type::kFloat16:
      return body(Float16());
  }
}

constexpr int kPanel = 16;  // rows

enum class Code : i64 { kNone, kInt4, kInt5, kInt6, kInt8, kE2m1, kE4m3 };
enum class ScaleType : i64 { kFloat32, kBFloat16, kFloat16, kE4m3, kE8m0, kInt8 };

// How quantised rows are packed; schemes.py describes the parts.
struct Scheme {
  Code code;
  ScaleType scale_type;
  i64 group, spanned;  // columns; whether `outer` is for each span, and not for the row
  i64 outer, outer_minima, scales, minima, zeros, codes;  // bytes into a panel, or kNone
};

// A stack of matrices in panels; panels.py describes the layout.
struct Weight {
  const char* data;
  Type type;  // of the values, or if they are quantised, of the model
  i64 count, rows, columns, panel_bytes;
  Scheme scheme;

  bool packed() const { return scheme.code != Code::kNone; }
  i64 panels() const { return ceil_div(rows, kPanel); }
  const char* panel(i64 matrix, i64 index) const { return data + (matrix * panels() + index) * panel_bytes; }
};

struct Range {
  i64 begin, end;

  i64 size() const { return end - begin; }
};

struct Batch {
  i64 rows, sequences;
  const std::int32_t *positions, *horizons, *sequence_of, *save_slots, *starts, *source_slots, *target_slots;

  Range rows_of(i64 sequence) const {
    const i64 begin = checked("first row", starts[sequence], 0, rows + 1);
    return {begin, checked("last row", starts[sequence + 1], begin, rows + 1)};
  }
};
