// The gated delta rule and the selective scan. For each row, both do
//     S = decay * S + outer(key, update);  out = query @ S
// The columns of S are independent, so a band of them stays in the first-level cache over many rows.
#pragma once

#include "functions.h"
#include "slots.h"
#include "team.h"

constexpr int kBandVectors = kLanes == 16 ? 2 : 4, kBand = kBandVectors * kLanes;

struct Band {
  Vec part[kBandVectors];
};

// `Band{}` would be cleared in memory, by a slow string instruction.
INLINE Band zero_band() {
  Band band;
  UNROLLED_FOR (int v = 0; v < kBandVectors; v++) band.part[v] = Vec{};
  return band;
}

// Columns past `width` are zero.
INLINE Band load_band(const float* from, i64 width) {
  Band band;
  UNROLLED_FOR (int v = 0, i = 0; v < kBandVectors; v++, i += kLanes)
    band.part[v] = i + kLanes <= width ? load(from + i) : i < width ? load(from + i, width - i) : Vec{};
  return band;
}

INLINE void store_band(float* to, const Band& band, i64 width) {
  UNROLLED_FOR (int v = 0, i = 0; v < kBandVectors; v++, i += kLanes) {
    if (i + kLanes <= width)
      store(to + i, band.part[v]);
    else if (i < width)
      store(to + i, band.part[v], width - i);
  }
}

// One row of the recurrence on one band, [depth, kBand]. Returns query @ S. With Probe it also sets
// `probed` to probe @ S, which saves the delta rule a second pass over the state.
template <bool Probe>
INLINE Band update_band(float* state, i64 depth, float decay, const float* key, const Band& update,
                        const float* query, const float* probe, Band& probed) {
  Band out = zero_band(), next = zero_band();
  for (i64 i = 0; i < depth; i++, state += kBand) {
    const Vec k = splat(key[i]), q = splat(query[i]), p = Probe ? splat(probe[i]) : Vec{};
    UNROLLED_FOR (int v = 0; v < kBandVectors; v++) {
      const Vec value = multiply_add(k, update.part[v], decay * load(state + v * kLanes));
      store(state + v * kLanes, value);
      add_product(out.part[v], q, value);
      if (Probe) add_product(next.part[v], p, value);
    }
  }
  probed = next;
  return out;
}

// advance(head, rows, bands) for every head of every sequence, on a working copy of its state that
// is cut into bands: [bands, depth, kBand].
template <class Advance>
void carry_heads(const Batch& batch, const Floats& state, Team& team, Advance advance) {
  const i64 heads = state.size[1], depth = state.size[2], width = state.size[3];
  const i64 size = depth * round_up(width, kBand);
  float* bands = team.own_scratch(size);
  team.share_uneven(batch.sequences * heads, [&](i64 task) {
    const i64 head = task % heads;
    const auto each_piece = [&](i64 slot, auto body) {
      for (i64 i = 0; i < depth; i++) {
        float* row = state.at(slot, head, i);
        prefetch_bytes(row, 4096, width * sizeof(float));  // the processor's own stops at a page's end
        for (i64 c = 0; c < width; c += kBand) body(row + c, bands + c * depth + i * kBand, width - c);
      }
    };
    const auto restore = [&](i64 slot) {
      if (slot == kNone) return void(std::fill_n(bands, size, 0.0f));
      each_piece(
          slot, [](float* kept, float* copy, i64 n) INLINED { store_band(copy, load_band(kept, n), kBand); });
    };
    const auto save = [&](i64 slot) {
      each_piece(
          slot, [](float* kept, float* copy, i64 n) INLINED { store_band(kept, load_band(copy, kBand), n); });
    };
    carry(
        batch, task / heads, state.size[0], restore, [&](Range rows) { advance(head, rows, bands); }, save);
  });
}

struct DeltaRule {
  Batch batch;
  Floats q, k, v, decay, beta, log_rate, decay_bias, state, out;
  double beta_scale;

  i64 work() const { return batch.rows * state.size[1] * state.size[2] * state.size[3] / 2; }

  void run(Team& team) const {
    carry_heads(batch, state, team, [&](i64 head, Range rows, float* bands) { advance(head, rows, bands); });
  }

  OUTLINED void advance(i64 head, Range rows, float* bands) const {
    const i64 depth = state.size[2], width = state.size[3], key_head = head / (v.size[1] / k.size[1]);
    // q and k are read as they are, and their norms folded into the scalars.
    struct {
      float decay, strength, q_scale, k_scale;
    } scalars[kMostCarried];
    const float rate = std::exp(log_rate[head]);
    for (i64 row = rows.begin; row < rows.end; row++)
      scalars[row - rows.begin] = {
          std::exp(-rate * softplus(decay.at(row)[head] + decay_bias[head])),
          float(beta_scale) / (1 + std::exp(-beta.at(row)[head])),
          1 / std::sqrt((sum_of_squares(q.at(row, key_head), depth) + 1e-6f) * depth),
          1 / std::sqrt(sum_of_squares(k.at(row, key_head), depth) + 1e-6f)};

    for (i64 c = 0; c < width; c += kBand, bands += depth * kBand) {
      Band recalled = zero_band();  // k @ S, before the row's decay
      const float* first_key = k.at(rows.begin, key_head);
      for (i64 i = 0; i < depth; i++)
        UNROLLED_FOR (int n = 0; n < kBandVectors; n++)
          add_product(recalled.part[n], splat(first_key[i]), load(bands + i * kBand + n * kLanes));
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

struct Scan {
  Batch batch;
  Floats x, b, c, step, log_rate, step_bias, skip, state, out;
  double step_range[2];

  i64 work() const { return batch.rows * state.size[1] * state.size[2] * state.size[3] / 2; }

  void run(Team& team) const {
    carry_heads(batch, state, team, [&](i64 head, Range rows, float* bands) { advance(head, rows, bands); });
  }

  OUTLINED void advance(i64 head, Range rows, float* bands) const {
    const i64 depth = state.size[2], width = state.size[3], group = head / (x.size[1] / b.size[1]);
    float steps[kMostCarried], decays[kMostCarried];
    const float rate = std::exp(log_rate[head]);
    for (i64 i = 0; i < rows.size(); i++) {
      const float dt = softplus(step.at(rows.begin + i)[head] + step_bias[head]);
      steps[i] = std::min(std::max(dt, float(step_range[0])), float(step_range[1]));
      decays[i] = std::exp(-rate * steps[i]);
    }
    for (i64 column = 0; column < width; column += kBand, bands += depth * kBand) {
      for (i64 i = 0, row = rows.begin; row < rows.end; i++, row++) {
        const Band input = load_band(x.at(row, head) + column, width - column);
        Band update, unused;
        UNROLLED_FOR (int n = 0; n < kBandVectors; n++) update.part[n] = steps[i] * input.part[n];
        Band result = update_band<false>(bands, depth, decays[i], b.at(row, group), update, c.at(row, group),
                                         nullptr, unused);
        UNROLLED_FOR (int n = 0; n < kBandVectors; n++) result.part[n] += skip[head] * input.part[n];
        store_band(out.at(row, head) + column, result, width - column);
      }
    }
  }
};
