// Helpers for the structs of abi.h that many operations use.
#pragma once

#include "abi.h"

// body(T()), where T is the C++ type of `type`.
template <class Body>
INLINE void with_type(Type type, Body body) {
  switch (type) {
    case Type::kFloat32:
      return body(float());
    case Type::kBfloat16:
      return body(BFloat16());
    case Type::kFloat16:
      return body(Float16());
  }
}

inline bool is_packed(const Weight& weight) { return weight.scheme.code != Code::kNone; }

// Of one matrix of the stack. panels.py describes the layout.
inline i64 panel_count(const Weight& weight) { return ceil_div(weight.rows, kPanel); }

inline const char* panel_at(const Weight& weight, i64 matrix, i64 index) {
  return weight.data + (matrix * panel_count(weight) + index) * weight.panel_bytes;
}

inline Range rows_of(const Batch& batch, i64 sequence) {
  const i64 begin = checked("first row", batch.starts[sequence], 0, batch.rows + 1);
  return {begin, checked("last row", batch.starts[sequence + 1], begin, batch.rows + 1)};
}
