// Root-mean-square and layer norms, with an optional gate.
#pragma once

#include "../runtime/row_wise.h"
#include "activation.h"

struct Norm : NormFields {
  i64 work() const { return x.size[0] * x.size[1] * x.size[2] * (gate ? 3 : 1); }

  Touched touched() const { return {&out, {&x, &gate}}; }

  void run_row(i64 row, ThreadPool& pool) const {
    float* scratch = pool.own_scratch(2 * x.size[2]);
    for (i64 group = 0; group < x.size[1]; group++) normalise(row, group, scratch);
  }

  void normalise(i64 row, i64 group, float* scratch) const {
    const i64 width = x.size[2];
    const float* from = x.at(row, group);
    float* changed = scratch;
    float* gates = scratch + width;
    if (gate) activate(gate_activation, gate.at(row, group), nullptr, gates, width);
    if (gate && gate_first) {
      for_vectors(width, [&](i64 i, auto lanes) INLINED {
        store(changed + i, load(from + i, lanes) * load(gates + i, lanes), lanes);
      });
      from = changed;
    }
    if (center) {
      Vec sum{};
      for_vectors(width, [&](i64 i, auto lanes) INLINED { sum += load(from + i, lanes); });
      const float mean = lane_sum(sum) / width;
      for_vectors(
          width, [&](i64 i, auto lanes) INLINED { store(changed + i, load(from + i, lanes) - mean, lanes); });
      from = changed;
    }
    const float scale = 1 / std::sqrt(sum_of_squares(from, width) / width + float(eps));
    const float* weights = weight.at_or_null(group);
    const float* biases = bias.at_or_null(group);
    const bool gate_last = gate && !gate_first;
    float* to = out.at(row, group);
    for_vectors(width, [&](i64 i, auto lanes) INLINED {
      Vec value = load(from + i, lanes) * scale;
      if (weights) value *= load(weights + i, lanes);
      if (biases) value += load(biases + i, lanes);
      if (gate_last) value *= load(gates + i, lanes);
      store(to + i, value, lanes);
    });
  }
};
