// Sums, limits and activations.
#pragma once

#include "../runtime/row_wise.h"
#include "activation.h"

struct Add : AddFields {
  i64 work() const { return x.size[0] * x.size[1] / 2; }

  Touched touched() const { return {&out, {&x, &y}}; }

  void run_row(i64 row, ThreadPool&) const {
    const float* first = x.at(row);
    const float* second = y.at_or_null(row);
    const float a = x_scale;
    const float b = y_scale;
    float* to = out.at(row);
    for_vectors(x.size[1], [&](i64 i, auto lanes) INLINED {
      const Vec value = a * load(first + i, lanes);
      store(to + i, second ? value + b * load(second + i, lanes) : value, lanes);
    });
  }
};

struct Limit : LimitFields {
  i64 work() const { return x.size[0] * x.size[1]; }

  Touched touched() const { return {&x, {&x, nullptr}}; }

  void run_row(i64 row, ThreadPool&) const {
    float* values = x.at(row);
    const Vec high = splat(bound);
    for_vectors(x.size[1], [&](i64 i, auto lanes) INLINED {
      const Vec value = load(values + i, lanes);
      store(values + i, soft ? high * tanh(value / high) : at_most(at_least(value, -high), high), lanes);
    });
  }
};

struct Activate : ActivateFields {
  i64 work() const { return 2 * out.size[0] * out.size[1]; }

  Touched touched() const { return {&out, {&x, &y}}; }

  void run_row(i64 row, ThreadPool&) const {
    const i64 width = out.size[1];
    const i64 groups = x.size[1];
    if (groups == width) return activate(activation, x.at(row), y.at_or_null(row), out.at(row), width);
    const i64 run = width / groups;
    for (i64 group = 0; group < groups; group++) {
      const Vec gate = apply(activation, splat(x.at(row)[group]));
      const float* from = y.at(row) + group * run;
      float* to = out.at(row) + group * run;
      for_vectors(run, [&](i64 i, auto lanes) INLINED {
        store(to + i, gate * gate_factor(activation, load(from + i, lanes)), lanes);
      });
    }
  }
};
