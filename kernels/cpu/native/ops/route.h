// Choosing experts.
#pragma once

#include "../runtime/thread_pool.h"
#include "activation.h"

struct Route : RouteFields {
  i64 work() const { return logits.size[0] * logits.size[1] * (ids.size[1] + 4); }

  void run(ThreadPool& pool) const {
    const i64 experts = logits.size[1];
    const i64 k = ids.size[1];
    pool.parallel_for(logits.size[0], [&](i64 row) {
      float* scores = pool.own_scratch(3 * experts + groups);
      float* choices = scores + experts;
      score(logits.at(row), scores);
      for (i64 i = 0; i < experts; i++) choices[i] = comparable(bias ? scores[i] + bias[i] : scores[i]);
      if (top_groups < groups) bar_groups(choices, choices + experts);
      float total = 0;
      for (i64 j = 0; j < k; j++) {
        const i64 id = take_best(choices, experts);
        ids.at(row)[j] = id;
        total += scores[id];
      }
      // Experts are summed in order of id, so that streaming them in passes gives the same bits.
      std::sort(ids.at(row), ids.at(row) + k);
      const float divisor = renormalize ? total + float(eps) : 1;
      for (i64 j = 0; j < k; j++) weights.at(row)[j] = scores[ids.at(row)[j]] / divisor * float(scale);
    });
  }

  void score(const float* from, float* scores) const {
    const i64 experts = logits.size[1];
    if (scoring == Scoring::kSigmoid) {
      Activation sigmoid{};
      sigmoid.function = Function::kSigmoid;
      sigmoid.slope = 1;
      sigmoid.limit = kInfinity;
      return activate(sigmoid, from, nullptr, scores, experts);
    }
    if (scoring == Scoring::kSqrtSoftplus) {
      for (i64 i = 0; i < experts; i++) scores[i] = std::sqrt(softplus(from[i]));
      return;
    }
    const float peak = *std::max_element(from, from + experts);
    Vec sum{};
    for_vectors(experts, [&](i64 i, auto lanes) INLINED {
      store(scores + i, exp(load(from + i, lanes) - peak), lanes);
      sum += load(scores + i, lanes);
    });
    const float total = lane_sum(sum);
    for (i64 i = 0; i < experts; i++) scores[i] /= total;
  }

  // NaN ranks highest, as in torch. Nothing ranks at -inf, which marks what is taken or barred.
  static float comparable(float x) {
    return x == x ? std::max(x, std::numeric_limits<float>::lowest()) : kInfinity;
  }

  static i64 take_best(float* values, i64 n) {
    const i64 best = std::max_element(values, values + n) - values;
    values[best] = -kInfinity;
    return best;
  }

  // Sets the choices of every expert outside the best groups to -inf.
  void bar_groups(float* choices, float* scratch) const {
    const i64 experts = logits.size[1];
    const i64 size = experts / groups;
    float* left = scratch;
    float* ranks = scratch + experts;
    std::copy_n(choices, experts, left);
    for (i64 group = 0, first = 0; group < groups; group++, first += size) {
      float sum = 0;
      for (i64 j = 0; j < group_best; j++) sum += choices[first + take_best(left + first, size)];
      ranks[group] = comparable(sum);
    }
    for (i64 j = 0; j < top_groups; j++) take_best(ranks, groups);
    for (i64 group = 0; group < groups; group++)
      if (ranks[group] != -kInfinity) std::fill_n(choices + group * size, size, -kInfinity);
  }
};
