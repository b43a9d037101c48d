// The delta rule and the selective scan whose decay differs from channel to channel.
#pragma once

#include "state_bands.h"

// max(x, 0) + log(1 + e) for e = exp(-|x|). That logarithm is 2 atanh(s) for s = e / (2 + e), at most 1/3.
INLINE Vec softplus_lanes(Vec x) {
  const Vec e = exp(-magnitude(x));
  const Vec s = e / (2.0f + e);
  Vec series = splat(2.0f / 13);
  UNROLLED_FOR (float term : {2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f})
    series = multiply_add(series, s * s, splat(term));
  return multiply_add(series, s, at_least(x, Vec{}));
}

struct ChannelDeltaRule : ChannelDeltaRuleFields {
  // What one row of one head contributes, in scratch memory. Each array has an entry for each row of the
  // state.
  struct Prepared {
    static constexpr i64 kArrays = 4;

    float* query;  // normalised
    float* key;    // normalised
    float* decay;
    float* probe;  // key * decay, so that probe @ S is what the key recalls once S has decayed

    Prepared(float* scratch, i64 index, i64 depth)
        : query(scratch + index * kArrays * depth),
          key(query + depth),
          decay(key + depth),
          probe(decay + depth) {}
  };

  i64 work() const { return batch.rows * state.size[1] * state.size[2] * state.size[3] / 2; }

  void run(ThreadPool& pool) const {
    const auto scratch = [&] { return pool.spare_scratch(kMostCarried * Prepared::kArrays * state.size[2]); };
    carry_heads(
        batch, state, pool, [&](auto... given) { advance(scratch(), given...); },
        [&](auto... given) { decode(scratch(), given...); });
  }

  float strength_of(i64 row, i64 head) const { return 1 / (1 + std::exp(-beta.at(row)[head])); }

  OUTLINED void prepare(i64 row, i64 head, Prepared to) const {
    const i64 depth = state.size[2];
    const float* query = q.at(row, head);
    const float* key = k.at(row, head);
    const float* gates = decay.at(row, head);
    const float* biases = decay_bias.at(head);
    const float q_scale = 1 / std::sqrt((sum_of_squares(query, depth) + 1e-6f) * depth);
    const float k_scale = 1 / std::sqrt(sum_of_squares(key, depth) + 1e-6f);
    const float rate = std::exp(log_rate[head]);
    const float floor = log_decay_floor;  // zero if there is none
    for_vectors(depth, [&](i64 i, auto lanes) INLINED {
      const Vec gate = load(gates + i, lanes) + load(biases + i, lanes);
      const Vec kept = exp(floor < 0 ? floor * sigmoid(rate * gate) : -rate * softplus_lanes(gate));
      const Vec unit_key = k_scale * load(key + i, lanes);
      store(to.query + i, q_scale * load(query + i, lanes), lanes);
      store(to.key + i, unit_key, lanes);
      store(to.decay + i, kept, lanes);
      store(to.probe + i, unit_key * kept, lanes);
    });
  }

  OUTLINED void decode(float* scratch, i64 head, i64 row, InPlace own, float* update) const {
    const Prepared now(scratch, 0, own.depth);
    const float strength = strength_of(row, head);
    const float* value = v.at(row, head);
    prepare(row, head, now);
    own.recall(now.probe, update);
    for_vectors(own.width, [&](i64 c, auto lanes) INLINED {
      store(update + c, strength * (load(value + c, lanes) - load(update + c, lanes)), lanes);
    });
    own.update(now.decay, now.key, update, now.query, out.at(row, head));
  }

  OUTLINED void advance(float* scratch, i64 head, Range rows, float* bands) const {
    const i64 depth = state.size[2];
    const i64 width = state.size[3];
    float strengths[kMostCarried];
    for (i64 i = 0, row = rows.begin; row < rows.end; i++, row++) {
      // Rows are too far apart for the processor to fetch the next on its own.
      for (const Floats* input : {&q, &k, &decay, &v})
        prefetch_bytes(input->at(row, head), 2 * input->stride[0] * sizeof(float),
                       input->size[2] * sizeof(float));
      prepare(row, head, Prepared(scratch, i, depth));
      strengths[i] = strength_of(row, head);
    }
    for (i64 c = 0; c < width; c += kBand, bands += depth * kBand) {
      Band recalled = recall_band(bands, depth, Prepared(scratch, 0, depth).probe);
      for (i64 i = 0, row = rows.begin; row < rows.end; i++, row++) {
        const Prepared now(scratch, i, depth);
        const Prepared next(scratch, std::min(i + 1, rows.size() - 1), depth);
        Band update = load_band(v.at(row, head) + c, width - c);
        UNROLLED_FOR (int n = 0; n < kBandVectors; n++)
          update.part[n] = strengths[i] * (update.part[n] - recalled.part[n]);
        const Band result =
            update_band<true>(bands, depth, now.decay, now.key, update, now.query, next.probe, recalled);
        store_band(out.at(row, head) + c, result, width - c);
      }
    }
  }
};

// Channels are independent. A task keeps the state and the rates of a few in the first-level cache.
struct ChannelScan : ChannelScanFields {
  static constexpr i64 kChannels = 128;  // in one task

  i64 work() const { return 8 * batch.rows * state.size[1] * state.size[2]; }

  void run(ThreadPool& pool) const {
    const i64 depth = state.size[1];
    const i64 blocks = ceil_div(x.size[1], kChannels);
    pool.parallel_for_dynamic(batch.sequences * blocks, [&](i64 task) {
      const i64 first = task % blocks * kChannels;
      const i64 width = std::min(kChannels, x.size[1] - first);
      // Both are [vectors of channels, depth, kLanes].
      float* current = pool.own_scratch(2 * depth * kChannels);
      float* rates = current + depth * kChannels;
      const auto each_vector = [&](auto body) INLINED {
        for (i64 n = 0; n < depth; n++)
          for_vectors(width,
                      [&](i64 i, auto lanes) INLINED { body(n, first + i, i * depth + n * kLanes, lanes); });
      };
      const auto restore = [&](i64 slot) {
        each_vector([&](i64 n, i64 channel, i64 place, auto lanes) INLINED {
          store(current + place, slot == kNone ? Vec{} : load(state.at(slot, n) + channel, lanes));
          store(rates + place, -exp(load(log_rate.at(n) + channel, lanes)));
        });
      };
      const auto advance = [&](Range rows) {
        for (i64 row = rows.begin; row < rows.end; row++) scan_row(row, first, width, rates, current);
      };
      const auto save = [&](i64 slot) {
        each_vector([&](i64 n, i64 channel, i64 place, auto lanes)
                        INLINED { store(state.at(slot, n) + channel, load(current + place), lanes); });
      };
      carry(batch, task / blocks, state.size[0], restore, advance, save);
    });
  }

  OUTLINED void scan_row(i64 row, i64 first, i64 width, const float* rates, float* current) const {
    const i64 depth = state.size[1];
    const float* inputs = x.at(row) + first;
    const float* steps = step.at(row) + first;
    const float* writes = b.at(row);
    const float* reads = c.at(row);
    const float* skips = skip.data + first;
    float* results = out.at(row) + first;
    // Rows are too far apart for the processor to fetch the next on its own.
    for (const Floats* operand : {&x, &step, &out})
      prefetch_bytes(operand->at(row) + first, operand->stride[0] * sizeof(float), width * sizeof(float));
    // The steps are made in a loop of their own, where their long chains of dependent instructions overlap.
    Vec dts[kChannels / kLanes];
    for_vectors(width,
                [&](i64 i, auto lanes) INLINED { dts[i / kLanes] = softplus_lanes(load(steps + i, lanes)); });
    for_vectors(width, [&](i64 i, auto lanes) INLINED {
      const Vec input = load(inputs + i, lanes);
      const Vec dt = dts[i / kLanes];
      const Vec update = dt * input;
      Vec sum = load(skips + i, lanes) * input;
      for (i64 n = 0, place = i * depth; n < depth; n++, place += kLanes) {
        const Vec value =
            multiply_add(exp(dt * load(rates + place)), load(current + place), writes[n] * update);
        store(current + place, value);
        add_product(sum, splat(reads[n]), value);
      }
      store(results + i, sum, lanes);
    });
  }
};
