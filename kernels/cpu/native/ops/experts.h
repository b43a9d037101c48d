// The matmuls of the chosen experts. Choices are sorted by expert, so each matrix is read once.
#pragma once

#include "../gemm/matmul.h"
#include "activation.h"

struct Experts : ExpertsFields {
  // The choices in order of slot.
  struct Order {
    std::vector<i64> starts;    // [count + 1]: each slot's first place
    std::vector<i64> place_of;  // [T * k]: kNone for a choice that is left to another pass
    std::vector<i64> tokens;    // by place
    std::vector<float> weights;
  };

  i64 work() const { return 3 * ids.size[1] * matmul_work(down, x.size[0]); }

  void run(ThreadPool& pool) const {
    const Order order = sort();
    const i64 tokens = x.size[0];
    const i64 places = order.starts.back();
    const i64 width = down.columns;
    Matmul first{one_group(x, tokens), up, up_bias, one_group(inner, places)};
    Matmul second{one_group(inner, places), down, down_bias, one_group(outer, places)};
    first.sources = order.tokens.data();
    if (weight_input) first.scales = order.weights.data();
    for (i64 slot = 0; slot < up.count; slot++)
      for (Matmul* matmul : {&first, &second}) matmul->add(slot, {order.starts[slot], order.starts[slot + 1]}, 0);

    // This picks the matmul's method. It depends only on shapes, so that an expert gives the same bits
    // in whichever pass it runs.
    const i64 typical_rows = ceil_div(tokens * ids.size[1], slots.size[0]);
    multiply(first, typical_rows, pool);
    if (more_up.rows) {  // the gate and up matrices are stored differently
      first.weight = more_up;
      first.out.data += up.rows;
      if (up_bias) first.bias.data += up.rows;
      multiply(first, typical_rows, pool);
    }
    pool.team_for(2 * places * width).parallel_for(places, [&](i64 place) {
      float* row = inner.at(place);
      activate(activation, row, inner.size[1] == width ? nullptr : row + width, row, width);
    });
    multiply(second, typical_rows, pool);
    pool.team_for(places * down.rows / 2).parallel_for(tokens, [&](i64 token) { combine(order, token); });
  }

  static Floats one_group(const Floats& matrix, i64 rows) {
    return {matrix.data, {rows, 1, matrix.size[1]}, {matrix.stride[0], 0, 1}};
  }

  Order sort() const {
    const i64 k = ids.size[1];
    const i64 choices = ids.size[0] * k;
    Order order{std::vector<i64>(up.count + 1), std::vector<i64>(choices), std::vector<i64>(choices),
                std::vector<float>(choices)};
    std::vector<i64> slot_of(choices);
    for (i64 i = 0; i < choices; i++) {
      const i64 id = checked("expert", ids.at(i / k)[i % k], 0, slots.size[0]);
      slot_of[i] = checked("expert slot", slots[id], kNone, up.count);
      if (slot_of[i] != kNone) order.starts[slot_of[i] + 1]++;
    }
    for (i64 slot = 0; slot < up.count; slot++) order.starts[slot + 1] += order.starts[slot];
    std::vector<i64> next = order.starts;
    for (i64 i = 0; i < choices; i++) {
      const i64 place = slot_of[i] == kNone ? kNone : next[slot_of[i]]++;
      order.place_of[i] = place;
      if (place == kNone) continue;
      order.tokens[place] = i / k;
      order.weights[place] = weights.at(i / k)[i % k];
    }
    return order;
  }

  void combine(const Order& order, i64 token) const {
    const i64 k = ids.size[1];
    float* to = out.at(token);
    if (!accumulate) std::fill_n(to, down.rows, 0.0f);
    for (i64 j = 0; j < k; j++) {
      const i64 place = order.place_of[token * k + j];
      if (place == kNone) continue;
      const float* from = outer.at(place);
      const Vec weight = splat(weight_input ? 1 : order.weights[place]);
      for_vectors(down.rows, [&](i64 i, auto lanes) INLINED {
        store(to + i, multiply_add(weight, load(from + i, lanes), load(to + i, lanes)), lanes);
      });
    }
  }
};
