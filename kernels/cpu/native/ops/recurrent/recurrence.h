// The gated delta rule and the selective scan, with one decay a head.
#pragma once

#include "channel_recurrence.h"
#include "state_bands.h"

struct DeltaRule : DeltaRuleFields {
  i64 work() const { return batch.rows * state.size[1] * state.size[2] * state.size[3] / 2; }

  void run(ThreadPool& pool) const {
    carry_heads(
        batch, state, pool, [&](auto... given) { advance(given...); },
        [&](auto... given) { decode(given...); });
  }

  // q and k are not normalised in memory. `q_scale` and `k_scale` are their inverse norms.
  struct Scalars {
    float decay;
    float strength;
    float q_scale;
    float k_scale;
  };

  i64 key_head_of(i64 head) const { return head / (v.size[1] / k.size[1]); }

  INLINE Scalars scalars_of(i64 row, i64 head, float rate) const {
    const i64 depth = state.size[2];
    const i64 key_head = key_head_of(head);
    return {std::exp(-rate * softplus(decay.at(row)[head] + decay_bias[head])),
            float(beta_scale) / (1 + std::exp(-beta.at(row)[head])),
            1 / std::sqrt((sum_of_squares(q.at(row, key_head), depth) + 1e-6f) * depth),
            1 / std::sqrt(sum_of_squares(k.at(row, key_head), depth) + 1e-6f)};
  }

  OUTLINED void decode(i64 head, i64 row, InPlace own, float* update) const {
    const Scalars s = scalars_of(row, head, std::exp(log_rate[head]));
    const float* key = k.at(row, key_head_of(head));
    const float* value = v.at(row, head);
    float* result = out.at(row, head);
    own.recall(key, update);
    for_vectors(own.width, [&](i64 c, auto lanes) INLINED {
      const Vec error = load(value + c, lanes) - s.decay * s.k_scale * load(update + c, lanes);
      store(update + c, s.k_scale * s.strength * error, lanes);
    });
    own.update(s.decay, key, update, q.at(row, key_head_of(head)), result);
    for_vectors(own.width, [&](i64 c, auto lanes)
                               INLINED { store(result + c, load(result + c, lanes) * s.q_scale, lanes); });
  }

  OUTLINED void advance(i64 head, Range rows, float* bands) const {
    const i64 depth = state.size[2];
    const i64 width = state.size[3];
    const i64 key_head = key_head_of(head);
    Scalars scalars[kMostCarried];
    const float rate = std::exp(log_rate[head]);
    for (i64 row = rows.begin; row < rows.end; row++) scalars[row - rows.begin] = scalars_of(row, head, rate);

    for (i64 c = 0; c < width; c += kBand, bands += depth * kBand) {
      Band recalled = recall_band(bands, depth, k.at(rows.begin, key_head));  // before the row's decay
      for (i64 row = rows.begin; row < rows.end; row++) {
        const auto& s = scalars[row - rows.begin];
        Band update = load_band(v.at(row, head) + c, width - c);
        UNROLLED_FOR (int n = 0; n < kBandVectors; n++)
          update.part[n] = s.k_scale * s.strength * (update.part[n] - s.decay * s.k_scale * recalled.part[n]);
        const float* next_key = k.at(std::min(row + 1, rows.end - 1), key_head);
        Band result = update_band<true>(bands, depth, s.decay, k.at(row, key_head), update,
                                        q.at(row, key_head), next_key, recalled);
        UNROLLED_FOR (int n = 0; n < kBandVectors; n++) result.part[n] *= s.q_scale;
        store_band(out.at(row, head) + c, result, width - c);
      }
    }
  }
};

struct Scan : ScanFields {
  i64 work() const { return batch.rows * state.size[1] * state.size[2] * state.size[3] / 2; }

  void run(ThreadPool& pool) const {
    carry_heads(
        batch, state, pool, [&](auto... given) { advance(given...); },
        [&](auto... given) { decode(given...); });
  }

  float dt_of(i64 row, i64 head) const {
    const float dt = softplus(step.at(row)[head] + step_bias[head]);
    return std::min(std::max(dt, float(step_range[0])), float(step_range[1]));
  }

  OUTLINED void decode(i64 head, i64 row, InPlace own, float* update) const {
    const i64 group = head / (x.size[1] / b.size[1]);
    const float dt = dt_of(row, head);
    const float* input = x.at(row, head);
    float* result = out.at(row, head);
    for_vectors(own.width,
                [&](i64 i, auto lanes) INLINED { store(update + i, dt * load(input + i, lanes), lanes); });
    own.update(std::exp(-std::exp(log_rate[head]) * dt), b.at(row, group), update, c.at(row, group), result);
    for_vectors(own.width, [&](i64 i, auto lanes) INLINED {
      store(result + i, load(result + i, lanes) + skip[head] * load(input + i, lanes), lanes);
    });
  }

  OUTLINED void advance(i64 head, Range rows, float* bands) const {
    const i64 depth = state.size[2];
    const i64 width = state.size[3];
    const i64 group = head / (x.size[1] / b.size[1]);
    float dts[kMostCarried];
    float decays[kMostCarried];
    const float rate = std::exp(log_rate[head]);
    for (i64 i = 0; i < rows.size(); i++) {
      dts[i] = dt_of(rows.begin + i, head);
      decays[i] = std::exp(-rate * dts[i]);
    }
    for (i64 column = 0; column < width; column += kBand, bands += depth * kBand) {
      for (i64 i = 0, row = rows.begin; row < rows.end; i++, row++) {
        const Band input = load_band(x.at(row, head) + column, width - column);
        Band update;
        Band unused;
        UNROLLED_FOR (int n = 0; n < kBandVectors; n++) update.part[n] = dts[i] * input.part[n];
        Band result = update_band<false>(bands, depth, decays[i], b.at(row, group), update, c.at(row, group),
                                         nullptr, unused);
        UNROLLED_FOR (int n = 0; n < kBandVectors; n++) result.part[n] += skip[head] * input.part[n];
        store_band(out.at(row, head) + column, result, width - column);
      }
    }
  }
};
