// The matmul on AMX tiles, with both sides in bfloat16.
//
// A task is one job times one block of panels. It goes through the weights a piece at a time: two panels,
// by as many columns as stay in the first-level cache. Each pass multiplies the piece by 32 input rows.
// All prefetch the next piece. Unless the piece is tiles already, the first pass makes them, just ahead of their use.
#pragma once

#include "amx_activations.h"
#include "amx_weights.h"

// Prefetches from pairs of streams, a few lines at each step of a pass.
template <int Pairs>
struct Streams {
  const void* base;
  i64 offset;
  i64 apart;  // bytes from the first stream of a pair to the second
  i64 lines;  // from one pair to the next
  i64 count;  // lines of each stream at each step

  INLINE void fetch(i64 step) const {
    for (i64 line = step * count; line < (step + 1) * count; line++) {
      UNROLLED_FOR (int pair = 0; pair < Pairs; pair++) {
        prefetch(base, offset + (pair * lines + line) * kLine);
        prefetch(base, offset + (pair * lines + line) * kLine + apart);
      }
    }
  }
};

template <class Reader>
class AmxTask {
 public:
  AmxTask(const Matmul& matmul, const AmxInputs& inputs, i64 job, Range panels, ThreadPool& pool)
      : matmul_(matmul),
        weight_(matmul.weight),
        inputs_(inputs),
        output_(matmul, pool.threads),
        number_(job),
        job_(matmul.jobs[job]),
        panels_(panels),
        pairs_(ceil_div(panels.size(), 2)),
        passes_(ceil_div(job_.rows.size(), kAmxSide)),
        chunk_(ceil_div(inputs.steps, ceil_div(inputs.steps, most_steps(pairs_)))),
        in_place_(std::is_same_v<Reader, Bfloat16Tiles> && weight_.columns % kAmxDepth == 0) {
    const i64 tile_floats = Reader::kPlanes * 2 * chunk_ * kAmxTileFloats;
    const i64 sum_floats = pairs_ * passes_ * kSums;
    float* scratch = pool.own_scratch(tile_floats + sum_floats + panels.size() * factor_floats(weight_));
    tiles_ = reinterpret_cast<AmxTile*>(scratch);
    sums_ = scratch + tile_floats;
    factors_ = sums_ + sum_floats;
  }

  void run() {
    for (i64 first = 0; first < inputs_.steps; first += chunk_) {
      for (i64 pair = 0; pair < pairs_; pair++) {
        const Piece piece{pair, {first, std::min(inputs_.steps, first + chunk_)}};
        in_place_ ? multiply_pass<false>(piece, 0) : multiply_pass<true>(piece, 0);
        for (i64 pass = 1; pass < passes_; pass++) multiply_pass<false>(piece, pass);
      }
    }
    output_.finish();
  }

 private:
  static constexpr i64 kSums = kAmxSide * kAmxSide;

  // A piece of 16-bit weights is long enough to be read as several streams, to which memory delivers more.
  static constexpr int kStreamPairs = Reader::kTileBytes == sizeof(AmxTile) ? kStreams / 2 : 1;

  static i64 most_steps(i64 pairs) {
    return (pairs == 1 ? kAmxPieceSteps : kAmxBlockedPieceSteps) / Reader::kPlanes;
  }

  struct Piece {
    i64 pair;     // of panels, within the block
    Range steps;  // tiles along a row
  };

  // A pair that overhangs the matrix takes the last panel again, and its result is dropped.
  Reader reader(Piece piece, int side) const {
    const i64 index = std::min(2 * piece.pair + side, panels_.size() - 1);
    const char* panel = panel_at(weight_, job_.matrix, panels_.begin + index);
    float* factors = factors_ + index * factor_floats(weight_);
    if (is_packed(weight_) && piece.steps.begin == 0) read_factors(weight_, panel, {0, weight_.columns}, factors);
    return Reader(weight_, panel, factors, piece.steps.begin);
  }

  AmxOperand stored(Piece piece) const {
    const char* panel = panel_at(weight_, job_.matrix, panels_.begin + 2 * piece.pair);
    const bool overhangs = 2 * piece.pair + 1 == panels_.size();
    return {reinterpret_cast<const AmxTile*>(panel) + piece.steps.begin, overhangs ? 0 : inputs_.steps};
  }

  template <bool Decodes>
  OUTLINED void multiply_pass(Piece piece, i64 pass) {
    const i64 steps = piece.steps.size();
    const i64 first_row = job_.rows.begin + pass * kAmxSide;
    const Range rows{first_row, std::min(job_.rows.end, first_row + kAmxSide)};
    const i64 column = (panels_.begin + 2 * piece.pair) * kPanel;
    const bool last = piece.steps.end == inputs_.steps;
    const AmxOperand left = inputs_.at(number_, pass, piece.steps.begin);
    const AmxOperand right = in_place_ ? stored(piece) : AmxOperand{tiles_, chunk_};
    float* const sums = sums_ + (chunk_ < inputs_.steps ? (piece.pair * passes_ + pass) * kSums : 0);

    const auto weights = next_weights(piece, pass);
    const auto inputs = next_inputs(piece, left);
    const i64 rows_a_step = ceil_div(kAmxSide, steps);
    const auto overlap = [&](i64 step) INLINED {
      weights.fetch(step);
      inputs.fetch(step);
      output_.write(rows_a_step);
    };
    const auto multiply = [&](AmxOperand a, AmxOperand b, bool add, auto each_step)
                              INLINED { amx_matmul(a, b, steps, rows.size(), add, sums, each_step); };
    if constexpr (Decodes) {
      Reader readers[2] = {reader(piece, 0), reader(piece, 1)};
      const auto decode = [&](i64 step) INLINED {
        for (int side = 0; side < 2; side++) readers[side].next(tiles_ + side * chunk_ + step, 2 * chunk_);
      };
      decode(0);
      multiply(left, right, piece.steps.begin > 0, [&](i64 step) INLINED {
        overlap(step);
        if (step + 1 < steps) decode(step + 1);
      });
    } else {
      multiply(left, right, piece.steps.begin > 0, overlap);
    }
    if constexpr (Reader::kPlanes == 2) {  // the product of the two low planes is too small to matter
      multiply({left.tiles + inputs_.plane_tiles, left.apart}, right, true, [](i64) {});
      multiply(left, {right.tiles + 2 * chunk_, right.apart}, true, [](i64) {});
    }
    if (last) output_.take(job_, rows, column, sums);
  }

  // This pass's part of the next piece. After a task's last piece, that is probably the next task's first.
  Streams<kStreamPairs> next_weights(Piece piece, i64 pass) const {
    const bool wraps = piece.pair + 1 == pairs_;
    const bool deeper = wraps && piece.steps.end < inputs_.steps;
    const i64 pair = deeper ? 0 : piece.pair + 1;
    const i64 step = deeper ? piece.steps.end : wraps ? 0 : piece.steps.begin;
    const i64 codes = is_packed(weight_) ? weight_.scheme.codes : 0;  // the factors come before them
    const i64 begin = step ? codes + step * Reader::kTileBytes : 0;
    const i64 lines = (codes + (step + chunk_) * Reader::kTileBytes - begin) / kLine / kStreamPairs;
    const i64 count = ceil_div(lines, passes_ * piece.steps.size());
    const i64 done = pass * piece.steps.size() * count;
    return {panel_at(weight_, job_.matrix, panels_.begin),
            2 * pair * weight_.panel_bytes + begin + done * kLine, weight_.panel_bytes, lines,
            done < lines ? count : 0};
  }

  // This pair's part of the same rows' next columns. Blocks of one pair mean that the inputs are in the
  // cache.
  Streams<1> next_inputs(Piece piece, AmxOperand left) const {
    const i64 count = pairs_ > 1 ? ceil_div(kAmxRows, pairs_) : 0;
    const i64 next = piece.steps.end < inputs_.steps ? chunk_ : -piece.steps.begin;
    const i64 offset = next * sizeof(AmxTile) + chunk_ * piece.pair * count * kLine;
    return {left.tiles, offset, left.apart * i64(sizeof(AmxTile)), 0, count};
  }

  const Matmul& matmul_;
  const Weight& weight_;
  const AmxInputs& inputs_;
  AmxOutput output_;
  const i64 number_;
  const Job& job_;
  const Range panels_;
  const i64 pairs_;
  const i64 passes_;
  const i64 chunk_;  // the steps of a piece
  const bool in_place_;  // whether the stored weights are whole tiles already
  AmxTile* tiles_;   // [planes, 2, chunk]: the current piece
  float* sums_;      // [pairs, passes, kSums]
  float* factors_;   // [panels, factor_floats]
};

template <class Reader>
void multiply_on_amx(const Matmul& matmul, ThreadPool& pool) {
  const AmxInputs inputs(matmul, Reader::kPlanes, pool);
  const i64 jobs = matmul.jobs.size();
  const i64 pairs = ceil_div(panel_count(matmul.weight), 2);
  // Inputs that stay in the cache need no blocking, and the weights are then read in the order of memory.
  const bool cached = inputs.bytes <= jobs * cache_bytes() * 5 / 8;
  const i64 most = std::min(kAmxBlockPairs, jobs * pairs / (kTasksPerThread * pool.threads));
  const i64 block = cached ? 1 : std::max<i64>(1, most);
  const i64 blocks = ceil_div(pairs, block);
  pool.parallel_for_ranges(jobs * blocks, [&](i64 begin, i64 end) {
    const AmxScope scope;
    for (i64 task = begin; task < end; task++) {
      const i64 first = task % blocks * 2 * block;
      const Range panels{first, std::min(panel_count(matmul.weight), first + 2 * block)};
      AmxTask<Reader>(matmul, inputs, task / blocks, panels, pool).run();
    }
  });
}
