// The causal depthwise convolution.
#pragma once

#include "../../runtime/thread_pool.h"
#include "../activation.h"
#include "slots.h"

struct Convolve : ConvolveFields {
  static constexpr i64 kChannels = 1024;  // in one task

  i64 work() const { return 4 * x.size[0] * x.size[1]; }

  void run(ThreadPool& pool) const {
    const i64 blocks = ceil_div(x.size[1], kChannels);
    const i64 taps = weight.size[0];
    const auto run_task = [&](i64 task) {
      const i64 first = task % blocks * kChannels;
      const i64 width = std::min(kChannels, x.size[1] - first);
      float* restored = pool.own_scratch(taps * kChannels);
      std::vector<const float*> window(taps);  // the latest inputs, oldest first
      // The source is copied, since a save may overwrite it while it is still in the window.
      const auto restore = [&](i64 slot) {
        for (i64 i = 0; slot != kNone && i < width; i += kLine / sizeof(float))
          for (i64 j = 0; j < taps - 1; j++) prefetch(state.at(slot, j) + first + i, 0);
        for (i64 j = 0; j < taps - 1; j++) {
          float* to = restored + j * kChannels;
          if (slot == kNone)
            std::fill_n(to, width, 0.0f);
          else
            convert(to, state.at(slot, j) + first, width);
          window[j + 1] = to;
        }
      };
      const auto advance = [&](Range rows) {
        for (i64 row = rows.begin; row < rows.end; row++) {
          std::copy(window.begin() + 1, window.end(), window.begin());
          window.back() = x.at(row) + first;
          // Rows are too far apart for the processor to fetch the next on its own.
          prefetch_bytes(x.at(row) + first, x.stride[0] * sizeof(float), width * sizeof(float));
          prefetch_bytes(out.at(row) + first, out.stride[0] * sizeof(float), width * sizeof(float));
          convolve_row(window.data(), first, width, out.at(row) + first);
        }
      };
      const auto save = [&](i64 slot) {
        for (i64 j = 0; j < taps - 1; j++) convert(state.at(slot, j) + first, window[j + 1], width);
      };
      carry(batch, task / blocks, state.size[0], restore, advance, save);
    };
    if (only_decodes(batch)) return pool.parallel_for(batch.sequences * blocks, run_task);
    pool.parallel_for_dynamic(batch.sequences * blocks, run_task);
  }

  OUTLINED void convolve_row(const float* const* window, i64 first, i64 width, float* to) const {
    const Floats taps = weight;
    const float* biases = bias ? bias.data + first : nullptr;
    for_vectors(width, [&](i64 i, auto lanes) INLINED {
      Vec sum = biases ? load(biases + i, lanes) : Vec{};
      for (i64 j = 0; j < taps.size[0]; j++)
        sum = multiply_add(load(taps.at(j) + first + i, lanes), load(window[j] + i, lanes), sum);
      store(to + i, sum, lanes);
    });
    activate(activation, to, nullptr, to, width);
  }
};
