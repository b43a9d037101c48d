// The exponential and the functions built on it, good to a few units in the last place. NaN passes through.
#pragma once

#include <cmath>

#include "simd.h"

// e^x = power * (1 + rest), for x in [-87, 88].
struct Exponential {
  Vec power;
  Vec rest;

  INLINE explicit Exponential(Vec x) {
    const Vec shifter = splat(0x1.8p23f);  // adding it rounds to an integer, held in the low bits
    const Vec shifted = multiply_add(x, splat(1.44269504f), shifter);
    const Vec n = shifted - shifter;
    // ln 2 is in two parts, the first so short that its product with n is exact.
    const Vec r = multiply_add(n, splat(-1.42860682e-6f), multiply_add(n, splat(-0.693145752f), x));
    // The Taylor series two terms at a time, since the chain of dependent steps sets the speed.
    const Vec square = r * r;
    const Vec low = multiply_add(r, splat(1.0f / 6), splat(0.5f));
    const Vec middle = multiply_add(r, splat(1.0f / 120), splat(1.0f / 24));
    const Vec high = multiply_add(r, splat(1.0f / 5040), splat(1.0f / 720));
    rest = multiply_add(square * square, multiply_add(square, high, middle), multiply_add(square, low, r));
    power = Vec((Bits(shifted) + 127) << 23);
  }
};

// Exactly zero below -87, and constant above 88.
INLINE Vec exp(Vec x) {
  const Exponential e(at_most(x, splat(88)));
  return x < -87.0f ? Vec{} : multiply_add(e.power, e.rest, e.power);
}

INLINE Vec sigmoid(Vec x) {
  const Vec e = exp(-magnitude(x));
  return (x < 0.0f ? e : splat(1)) / (1.0f + e);
}

INLINE Vec tanh(Vec x) {
  const Exponential e(2.0f * at_most(magnitude(x), splat(10)));
  const Vec less_one = multiply_add(e.power, e.rest, e.power - 1.0f);  // keeps its precision near 0
  return Vec(Bits(less_one / (less_one + 2.0f)) | (Bits(x) & 0x80000000));
}

// The normal distribution function, by Abramowitz and Stegun's formula 7.1.26; absolute error 1e-7.
INLINE Vec normal_cdf(Vec x) {
  const Vec z = magnitude(x) * 0.707106781f;
  const Vec t = 1.0f / multiply_add(z, splat(0.3275911f), splat(1));
  Vec series = splat(1.061405429f);
  UNROLLED_FOR (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    series = multiply_add(series, t, splat(term));
  const Vec tail = 0.5f * series * t * exp(-z * z);
  return x < 0.0f ? tail : 1.0f - tail;
}

inline float softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }
