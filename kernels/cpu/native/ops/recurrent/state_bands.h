// What the delta rules and the selective scan share. For each row, they all do
//     S = decay * S + outer(key, update);  out = query @ S
// The columns of S are independent, so a band of them stays in the first-level cache over many rows.
#pragma once

#include "../../runtime/thread_pool.h"
#include "../../simd/elementary.h"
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

// key @ S, on one band.
INLINE Band recall_band(const float* state, i64 depth, const float* key) {
  Band out = zero_band();
  for (i64 i = 0; i < depth; i++, state += kBand)
    UNROLLED_FOR (int v = 0; v < kBandVectors; v++)
      add_product(out.part[v], splat(key[i]), load(state + v * kLanes));
  return out;
}

// A decay is one number for the whole state, or an array with one for each of its rows.
INLINE Vec decay_of_row(float decay, i64) { return splat(decay); }
INLINE Vec decay_of_row(const float* decays, i64 i) { return splat(decays[i]); }

// One row of the recurrence on one band, [depth, kBand]. Returns query @ S. With Probe it also sets
// `probed` to probe @ S, which saves the delta rule a second pass over the state.
template <bool Probe, class Decay>
INLINE Band update_band(float* state, i64 depth, Decay decay, const float* key, const Band& update,
                        const float* query, const float* probe, Band& probed) {
  Band out = zero_band();
  Band next = zero_band();
  for (i64 i = 0; i < depth; i++, state += kBand) {
    const Vec d = decay_of_row(decay, i);
    const Vec k = splat(key[i]);
    const Vec q = splat(query[i]);
    const Vec p = Probe ? splat(probe[i]) : Vec{};
    UNROLLED_FOR (int v = 0; v < kBandVectors; v++) {
      const Vec value = multiply_add(k, update.part[v], d * load(state + v * kLanes));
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
      for_vectors(width, [&](i64 c, auto lanes) INLINED {
        Vec sum = load(out + c, lanes);
        UNROLLED_FOR (int r = 0; r < kRows; r++) add_product(sum, k[r], load(from + r * stride + c, lanes));
        store(out + c, sum, lanes);
      });
    });
  }

  // S = decay * S + outer(key, update);  out = query @ S
  template <class Decay>
  void update(Decay decay, const float* key, const float* update, const float* query, float* out) const {
    std::fill_n(out, width, 0.0f);
    in_runs([&, width = width, stride = stride](i64 i, auto rows) INLINED {
      constexpr int kRows = rows();
      const float* from = source + i * stride;
      float* to = target + i * stride;
      Vec d[kRows];
      Vec k[kRows];
      Vec q[kRows];
      UNROLLED_FOR (int r = 0; r < kRows; r++) {
        d[r] = decay_of_row(decay, i + r);
        k[r] = splat(key[i + r]);
        q[r] = splat(query[i + r]);
      }
      // Prefetch the next head's state, since this one is already in cache.
      const i64 row_bytes = stride * sizeof(float);
      prefetch_streams(source + depth * stride, depth * row_bytes, i * row_bytes, kRows * row_bytes);
      for_vectors(width, [&](i64 c, auto lanes) INLINED {
        const Vec change = load(update + c, lanes);
        Vec sum = load(out + c, lanes);
        UNROLLED_FOR (int r = 0; r < kRows; r++) {
          const Vec value = multiply_add(k[r], change, d[r] * load(from + r * stride + c, lanes));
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
  if (only_decodes(batch))
    return pool.parallel_for(batch.sequences * heads, [&](i64 task) {
      const i64 row = task / heads;
      const i64 head = task % heads;
      const auto at = [&](i64 slot) { return state.at(checked("slot", slot, 0, state.size[0]), head); };
      const InPlace own{at(batch.source_slots[row]), at(batch.target_slots[row]), depth, width,
                        state.stride[2]};
      decode(head, row, own, pool.own_scratch(size));
    });
  pool.parallel_for_dynamic(batch.sequences * heads, [&](i64 task) {
    const i64 head = task % heads;
    float* bands = pool.own_scratch(size);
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
