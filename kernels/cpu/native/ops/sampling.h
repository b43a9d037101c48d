// Drawing tokens. One thread does the whole of a draw, so its result depends on nothing else in the batch.
#pragma once

#include <vector>

#include "../runtime/thread_pool.h"
#include "../simd/elementary.h"

// Scores, and the amount that each counts for. Both are padded to whole vectors, with scores of -inf.
struct Candidates {
  static constexpr i64 kRun = 1024;  // summed in float32; the runs are summed in double

  float* scores;
  float* amounts;  // null if each counts for 1
  i64 count;

  // Those with a score of `pivot` or more, and the scores on either side of it.
  struct Above {
    double amount;
    i64 count;
    float lowest;
    float next;  // the highest of the rest
  };

  OUTLINED Above above(float pivot) const {
    double amount = 0;
    Ints counts{};
    Vec lowest = splat(kInfinity);
    Vec next = splat(-kInfinity);
    for (i64 first = 0; first < count; first += kRun) {
      Vec sum{};
      for (i64 i = first; i < std::min(count, first + kRun); i += kLanes) {
        const Vec x = load(scores + i);
        const Ints in = x >= pivot;
        counts -= in;
        if (amounts) sum += in ? load(amounts + i) : Vec{};
        lowest = at_most(lowest, in ? x : splat(kInfinity));
        next = at_least(next, in ? splat(-kInfinity) : x);
      }
      amount += lane_sum(sum);
    }
    i64 total = 0;
    for (int lane = 0; lane < kLanes; lane++) total += counts[lane];
    return {amounts ? amount : total, total, -lane_max(-lowest), lane_max(next)};
  }

  // Copies those from `low` to `high` into `room`, which may be where they are.
  OUTLINED Candidates between(float low, float high, Candidates room) const {
    Candidates kept{room.scores, amounts ? room.amounts : nullptr, 0};
    for (i64 i = 0; i < count; i++) {
      const float score = scores[i];
      kept.scores[kept.count] = score;
      if (amounts) kept.amounts[kept.count] = amounts[i];
      kept.count += (score >= low) & (score <= high);
    }
    std::fill(kept.scores + kept.count, kept.scores + round_up(kept.count, kLanes), -kInfinity);
    return kept;
  }

  // The highest score for which those that reach it amount to `wanted`, or else the lowest that is finite.
  // It halves the range of scores, and drops those outside it once they are most of the candidates.
  float threshold(double wanted, float high, Candidates room) const {
    Candidates left = *this;
    const Above finite = above(std::numeric_limits<float>::lowest());
    float low = finite.lowest;
    i64 reaching = finite.count;  // `low`
    Above beyond{};               // `high`
    while (low < high) {
      const Above split = left.above(std::max(low / 2 + high / 2, std::nextafter(low, high)));
      if (split.amount >= wanted) {
        low = split.lowest;
        reaching = split.count;
      } else {
        high = split.next;
        beyond = split;
      }
      if (8 * (reaching - beyond.count) > left.count) continue;
      left = left.between(low, high, room);
      wanted -= beyond.amount;
      reaching = left.count;
      beyond = {};
    }
    return low;
  }

  // The first whose amount takes the running sum past `fraction` of the whole.
  i64 at_fraction(double fraction) const {
    std::vector<float> runs;
    double whole = 0;
    for (i64 first = 0; first < count; first += kRun) {
      Vec sum{};
      for (i64 i = first; i < std::min(count, first + kRun); i += kLanes) sum += load(amounts + i);
      runs.push_back(lane_sum(sum));
      whole += runs.back();
    }
    double left = fraction * whole;
    const i64 first = kRun * passing(runs.data(), runs.size(), left);
    return first + passing(amounts + first, std::min(kRun, count - first), left);
  }

  // Where the values use up `left`, which keeps the remainder. Rounding never makes that a value of 0.
  static i64 passing(const float* values, i64 n, double& left) {
    i64 last = n - 1;
    while (last > 0 && values[last] == 0) last--;
    i64 i = 0;
    for (; i < last && values[i] <= left; i++) left -= values[i];
    return i;
  }
};

struct DrawTokens : DrawTokensFields {
  enum Setting { kTemperature, kTopP, kMinP, kUniform };
  enum Adjustment { kBias, kPenalty, kCost };

  i64 width() const { return logits.size[1]; }
  i64 work() const { return 4 * out.size[0] * width(); }

  void run(ThreadPool& pool) const {
    const i64 padded = round_up(width(), kLanes);
    pool.parallel_for_dynamic(out.size[0], [&](i64 draw) {
      float* scratch = pool.own_scratch(4 * padded);
      const Candidates all{scratch, scratch + padded, width()};
      const Candidates room{scratch + 2 * padded, scratch + 3 * padded, 0};
      score(draw, all.scores);
      std::fill(all.scores + width(), all.scores + padded, -kInfinity);
      out[draw] = choose(draw, all, room);
    });
  }

  void score(i64 draw, float* scores) const {
    std::copy_n(logits.at(checked("row of logits", logit_rows[draw], 0, logits.size[0])), width(), scores);
    const i64 begin = checked("first adjustment", starts[draw], 0, adjusted.size[0] + 1);
    const i64 end = checked("last adjustment", starts[draw + 1], begin, adjusted.size[0] + 1);
    for (i64 i = begin; i < end; i++) {
      const float* by = adjustments.at(i);
      float& x = scores[checked("adjusted token", adjusted[i], 0, width())];
      x += by[kBias];
      x = (x > 0 ? x / by[kPenalty] : x * by[kPenalty]) - by[kCost];
    }
    if (mask_of[draw] == kNone) return;
    const std::int32_t* words = masks.at(checked("mask", mask_of[draw], 0, masks.size[0]));
    const Bits lane_bits = (Bits{} + 1) << Bits(lane_numbers());
    for (i64 i = 0; i < width(); i += kLanes) {
      const Bits allowed = (std::uint32_t(words[i / 32]) >> i % 32) & lane_bits;
      store(scores + i, allowed != 0 ? load(scores + i) : splat(-kInfinity));
    }
  }

  i64 choose(i64 draw, Candidates all, Candidates room) const {
    const float* setting = settings.at(draw);
    const float peak = peak_of(all);
    if (!std::isfinite(peak)) return kNone;
    if (setting[kTemperature] == 0) return place_of(peak, all);
    float least = -kInfinity;
    if (top_k[draw] > 0 && top_k[draw] < width())
      least = Candidates{all.scores, nullptr, width()}.threshold(top_k[draw], peak, room);
    const double total = weigh(all, peak, setting[kTemperature], least);
    if (setting[kTopP] < 1) least = all.threshold(setting[kTopP] * total, peak, room);
    if (setting[kTopP] < 1 || setting[kMinP] > 0) drop(all, least, setting[kMinP]);
    return all.at_fraction(setting[kUniform]);
  }

  // NaN if any score is.
  static float peak_of(Candidates all) {
    Vec peaks = splat(-kInfinity);
    Ints unordered{};
    for (i64 i = 0; i < all.count; i += kLanes) {
      const Vec x = load(all.scores + i);
      peaks = at_least(peaks, x);
      unordered |= x != x;
    }
    return lane_sum(to_float(unordered)) ? std::nanf("") : lane_max(peaks);
  }

  // The first that has this score, which is the highest.
  static i64 place_of(float peak, Candidates all) {
    const auto run_from = [&](i64 first) {
      return Candidates{all.scores + first, nullptr, std::min(Candidates::kRun, all.count - first)};
    };
    i64 first = 0;
    while (peak_of(run_from(first)) != peak) first += Candidates::kRun;
    return std::find(all.scores + first, all.scores + all.count, peak) - all.scores;
  }

  OUTLINED static double weigh(Candidates all, float peak, float temperature, float least) {
    double total = 0;
    for (i64 first = 0; first < all.count; first += Candidates::kRun) {
      Vec sum{};
      for (i64 i = first; i < std::min(all.count, first + Candidates::kRun); i += kLanes) {
        const Vec x = load(all.scores + i);
        const Vec weight = x >= least ? exp((x - peak) / temperature) : Vec{};
        store(all.amounts + i, weight);
        sum += weight;
      }
      total += lane_sum(sum);
    }
    return total;
  }

  static void drop(Candidates all, float least_score, float least_weight) {
    for (i64 i = 0; i < all.count; i += kLanes) {
      const Vec weight = load(all.amounts + i);
      store(all.amounts + i, (load(all.scores + i) >= least_score) & (weight >= least_weight) ? weight : Vec{});
    }
  }
};
