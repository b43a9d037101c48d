// The gated delta rule and the selective scan. For each row, both do
//     S = decay * S + outer(key, update);  out = query @ S
// The columns of S are independent, so a band of them stays in the first-level cache over many rows.
#pragma once

#include "../runtime/thread_pool.h"
#include "../simd/elementary.h"
#include "slots.h"

constexpr int kBandVectors = kLanes == 16 ? 2 : 4;
constexpr int kBand = kBandVectors * kLanes;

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
  Band out = zero_band();
  Band next = zero_band();
  for (i64 i = 0; i < depth; i++, state += kBand) {
    const Vec k = splat(key[i]);
    const Vec q = splat(query[i]);
    const Vec p = Probe ? splat(probe[i]) : Vec{};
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

// A state as it lies in its slot, [depth, width]. A lone row reads it twice and writes it once, in
// memory order, which is cheaper than a working copy.
struct InPlace {
  const float* source;
  float* target;
  i64 depth;
  i64 width;
  i64 stride;

  // Calls body(i, Int<rows>()) on four rows at a time, so that a sum is loaded and stored once for all four.
  template <class Body>
  INLINE void in_runs(Body body) const {
    i64 i = 0;
    for (; i + 4 <= depth; i += 4) body(i, Int<4>());
    for (; i < depth; i++) body(i, Int<1>());
  }

  // out = key @ S
  void recall(const float* key, float* out) const {
    std::fill_n(out, width, 0.0f);
    in_runs([&, width = width, stride = stride](i64 i, auto rows) INLINED {
      constexpr int kRows = rows();
      const float* from = source + i * stride;
      Vec k[kRows];
      UNROLLED_FOR (int r = 0; r < kRows; r++) k[r] = splat(key[i + r]);
      prefetch_bytes(from, 4096, kRows * stride * sizeof(float));
      for_vectors(width, [&](i64 c, auto lanes) INLINED {
        Vec sum = load(out + c, lanes);
        UNROLLED_FOR (int r = 0; r < kRows; r++) add_product(sum, k[r], load(from + r * stride + c, lanes));
        store(out + c, sum, lanes);
      });
    });
  }

  // S = decay * S + outer(key, update);  out = query @ S
  void update(float decay, const float* key, const float* update, const float* query, float* out) const {
    std::fill_n(out, width, 0.0f);
    in_runs([&, width = width, stride = stride](i64 i, auto rows) INLINED {
      constexpr int kRows = rows();
      const float* from = source + i * stride;
      float* to = target + i * stride;
      Vec k[kRows];
      Vec q[kRows];
      UNROLLED_FOR (int r = 0; r < kRows; r++) {
        k[r] = splat(key[i + r]);
        q[r] = splat(query[i + r]);
      }
      // Prefetch the next head's state, since this one is already in cache.
      prefetch_bytes(from, depth * stride * sizeof(float), kRows * stride * sizeof(float));
      for_vectors(width, [&](i64 c, auto lanes) INLINED {
        const Vec change = load(update + c, lanes);
        Vec sum = load(out + c, lanes);
        UNROLLED_FOR (int r = 0; r < kRows; r++) {
          const Vec value = multiply_add(k[r], change, decay * load(from + r * stride + c, lanes));
          store(to + r * stride + c, value, lanes);
          add_product(sum, q[r], value);
        }
        store(out + c, sum, lanes);
      });
    });
  }
};

// Calls advance(head, rows, bands) for every head of every sequence. `bands` is a working copy of the head's
// state, [bands, depth, kBand]. If the whole batch decodes, it calls decode(head, row, state, scratch)
// instead, where `scratch` has room for one row of the state.
template <class Advance, class Decode>
void carry_heads(const Batch& batch, const Floats& state, ThreadPool& pool, Advance advance, Decode decode) {
  const i64 heads = state.size[1];
  const i64 depth = state.size[2];
  const i64 width = state.size[3];
  const i64 size = depth * round_up(width, kBand);
  float* bands = pool.own_scratch(size);
  if (only_decodes(batch))
    return pool.parallel_for(batch.sequences * heads, [&](i64 task) {
      const i64 row = task / heads;
      const i64 head = task % heads;
      const auto at = [&](i64 slot) { return state.at(checked("slot", slot, 0, state.size[0]), head); };
      const InPlace own{at(batch.source_slots[row]), at(batch.target_slots[row]), depth, width,
                        state.stride[2]};
      decode(head, row, own, bands);
    });
  pool.parallel_for_dynamic(batch.sequences * heads, [&](i64 task) {
    const i64 head = task % heads;
    const auto each_piece = [&](i64 slot, auto body) {
      for (i64 i = 0; i < depth; i++) {
        float* row = state.at(slot, head, i);
        prefetch_bytes(row, 4096, width * sizeof(float));  // hardware prefetch stops at a page's end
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
    carry(batch, task / heads, state.size[0], restore, [&](Range rows) { advance(head, rows, bands); }, save);
  });
}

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
