// Rotary positions.
#pragma once

#include <cmath>

#include "../../runtime/row_wise.h"

struct Angles : AnglesFields {
  i64 work() const { return 32 * out.size[0] * out.size[2]; }

  void run(ThreadPool& pool) const {
    pool.parallel_for(out.size[0], [&](i64 row) {
      const int regime = batch.horizons[row] > threshold;
      const i64 position = batch.positions[row] / block * block;
      for (i64 pair = 0; pair < out.size[2]; pair++) {
        const float angle = float(position + (shifts ? shifts.at(row)[pair] : 0)) * frequencies.at(regime)[pair];
        out.at(row, 0)[pair] = std::cos(angle) * float(scales[regime]);
        out.at(row, 1)[pair] = std::sin(angle) * float(scales[regime]);
      }
    });
  }
};

struct Rotate : RotateFields {
  i64 work() const { return x.size[0] * x.size[1] * x.size[2] / 2; }

  Touched touched() const { return {&x, {&x, &angles}}; }

  void run_row(i64 row, ThreadPool&) const {
    const i64 pairs = angles.size[2];
    const float* cosines = angles.at(row, 0);
    const float* sines = angles.at(row, 1);
    for (i64 head = 0; head < x.size[1]; head++) {
      float* values = x.at(row, head);
      if (interleaved) {
        for (i64 i = 0; i < pairs; i++) {
          const float a = values[2 * i];
          const float b = values[2 * i + 1];
          values[2 * i] = a * cosines[i] - b * sines[i];
          values[2 * i + 1] = b * cosines[i] + a * sines[i];
        }
      } else {
        for_vectors(pairs, [&](i64 i, auto lanes) INLINED {
          const Vec a = load(values + i, lanes);
          const Vec b = load(values + pairs + i, lanes);
          const Vec cos = load(cosines + i, lanes);
          const Vec sin = load(sines + i, lanes);
          store(values + i, a * cos - b * sin, lanes);
          store(values + pairs + i, b * cos + a * sin, lanes);
        });
      }
    }
  }
};
