// Sums, limits and activations.
#pragma once

#include "functions.h"
#include "team.h"

struct Add {
  Floats x, y, out;
  double x_scale, y_scale;

  i64 work() const { return x.size[0] * x.size[1] / 2; }

  void run(Team& team) const {
    team.share(x.size[0], [&](i64 row) {
      const float *first = x.at(row), *second = y.at_or_null(row), a = x_scale, b = y_scale;
      float* to = out.at(row);
      for_vectors(x.size[1], [&](i64 i, auto lanes) INLINED {
        const Vec value = a * load(first + i, lanes);
        store(to + i, second ? value + b * load(second + i, lanes) : value, lanes);
      });
    });
  }
};

struct Limit {
  Floats x;
  double bound;
  i64 soft;

  i64 work() const { return x.size[0] * x.size[1]; }

  void run(Team& team) const {
    team.share(x.size[0], [&](i64 row) {
      float* values = x.at(row);
      const Vec high = splat(bound);
      for_vectors(x.size[1], [&](i64 i, auto lanes) INLINED {
        const Vec value = load(values + i, lanes);
        store(values + i, soft ? high * tanh(value / high) : at_most(at_least(value, -high), high), lanes);
      });
    });
  }
};

struct Activate {
  Activation activation;
  Floats x, y, out;

  i64 work() const { return 2 * out.size[0] * out.size[1]; }

  void run(Team& team) const {
    const i64 width = out.size[1], groups = x.size[1];
    team.share(out.size[0], [&](i64 row) {
      if (groups == width) return activate(activation, x.at(row), y.at_or_null(row), out.at(row), width);
      const i64 run = width / groups;
      for (i64 group = 0; group < groups; group++) {
        const Vec gate = activation(splat(x.at(row)[group]));
        const float* from = y.at(row) + group * run;
        float* to = out.at(row) + group * run;
        for_vectors(run, [&](i64 i, auto lanes) INLINED {
          store(to + i, gate * activation.factor(load(from + i, lanes)), lanes);
        });
      }
    });
  }
};
