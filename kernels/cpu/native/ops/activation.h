// Activation functions, alone or in a gated unit.
#pragma once

#include "../runtime/operands.h"
#include "../simd/elementary.h"

// A cap of 0 is none.
INLINE Vec soft_capped(Vec x, float cap) { return cap ? cap * tanh(x / cap) : x; }

INLINE Vec apply_unlimited(const Activation& activation, Vec x) {
  switch (activation.function) {
    case Function::kIdentity:
      break;
    case Function::kSilu:
      return soft_capped(x, activation.silu_cap) * sigmoid(float(activation.slope) * x);
    case Function::kGelu:
      return x * normal_cdf(x);
    case Function::kGeluTanh:
      return x * sigmoid(1.59576912f * (x + 0.044715f * x * x * x));
    case Function::kRelu:
      return at_least(x, Vec{});
    case Function::kRelu2:
      return at_least(x, Vec{}) * at_least(x, Vec{});
    case Function::kSigmoid:
      return sigmoid(x);
    case Function::kTanh:
      return tanh(x);
  }
  return x;
}

INLINE Vec apply(const Activation& activation, Vec x) {
  const Vec before = splat(activation.limit_after ? kInfinity : activation.limit);
  const Vec after = splat(activation.limit_after ? activation.limit : kInfinity);
  return at_most(apply_unlimited(activation, at_most(x, before)), after);
}

// What multiplies the function in a gated unit.
INLINE Vec gate_factor(const Activation& activation, Vec y) {
  y = soft_capped(y, activation.up_cap);
  return at_least(at_most(y, splat(activation.limit)), splat(-activation.limit)) + float(activation.offset);
}

template <class Apply, class Gate>
INLINE void activate_with(Apply function, Gate gate, const float* x, const float* y, float* out, i64 n) {
  for_vectors(n, [&](i64 i, auto lanes) INLINED {
    const Vec value = function(load(x + i, lanes));
    store(out + i, y ? value * gate(load(y + i, lanes)) : value, lanes);
  });
}

inline bool is_plain_silu(const Activation& a) {
  return a.function == Function::kSilu && a.slope == 1 && a.limit == kInfinity && !a.offset && !a.silu_cap && !a.up_cap;
}

// out = activation(x, y), where y may be null and out may be either input.
inline void activate(const Activation activation, const float* x, const float* y, float* out, i64 n) {
  if (is_plain_silu(activation))  // most models have it, and the options would double its cost
    return activate_with([](Vec v) INLINED { return v * sigmoid(v); }, [](Vec v) INLINED { return v; }, x, y, out, n);
  activate_with([&](Vec v) INLINED { return apply(activation, v); },
                [&](Vec v) INLINED { return gate_factor(activation, v); }, x, y, out, n);
}
