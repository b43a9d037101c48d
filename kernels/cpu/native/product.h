// Matrix products, cut into tiles and shared among a team. Linear and Experts both end up here.
#pragma once

#include "team.h"
#include "tile.h"

// Some rows of the input, times one matrix of a stack.
struct Job {
  i64 matrix;
  Range rows;  // of the output
  i64 group;   // the place on the middle axis of the input and the output
};

struct Product {
  Floats x;  // [T, groups, columns]
  Weight weight;
  Floats bias;  // [count, rows]
  Floats out;   // [R, groups, rows]
  std::vector<Job> jobs = {};
  const i64* sources = nullptr;   // [R]: the input row of each output row, if not the same
  const float* scales = nullptr;  // [R]

  // Every panel reads all of a job's input, so that is kept small enough to stay in cache.
  void add(i64 matrix, Range rows, i64 group) {
    constexpr i64 kMostRows = 576;
    for (i64 row = rows.begin; row < rows.end; row += kMostRows)
      jobs.push_back({matrix, {row, std::min(rows.end, row + kMostRows)}, group});
  }
};

// One job's rows times a block of panels. The block comes from memory for the first tile of rows,
// and from cache for the others.
template <class Format>
void multiply_block(const Product& product, const View<typename Format::Input>& x, const Job& job,
                    Range panels) {
  const Weight& weight = product.weight;
  const i64 tiles = ceil_div(job.rows.size(), kTileRows);
  const i64 last_column = std::min(weight.rows, panels.end * kPanel);
  Tile<Format> tile;
  tile.panel_bytes = weight.panel_bytes();
  tile.depth = weight.columns;
  tile.out_stride = product.out.stride[0];
  tile.pace = ceil_div(Format::kStepBytes, tiles);
  for (i64 index = 0, row = job.rows.begin; index < tiles; index++) {
    const i64 rows = ceil_div(job.rows.end - row, tiles - index), width = panels_for(rows) * kPanel;
    for (i64 r = 0; r < rows; r++) {
      tile.x[r] = x.at(product.sources ? product.sources[row + r] : row + r, job.group);
      tile.scales[r] = product.scales ? product.scales[row + r] : 1;
    }
    // A lone tile fetches just ahead of itself. Several each fetch a share of the next block.
    tile.ahead = tiles == 1 ? 1024 : panels.size() * tile.panel_bytes + index * tile.panel_bytes / tiles;
    for (i64 column = panels.begin * kPanel; column < last_column; column += width) {
      tile.weights = weight.panel(job.matrix, column / kPanel);
      tile.width = std::min(width, last_column - column);
      tile.bias = product.bias ? product.bias.at(job.matrix) + column : nullptr;
      tile.out = product.out.at(row, job.group) + column;
      with_constant<kTileRows>(rows, [&](auto count) { multiply_tile<Format, count()>(tile); });
    }
    row += rows;
  }
}

template <class Format>
void multiply_jobs(const Product& product, const View<typename Format::Input>& x, Team& team) {
  constexpr i64 kCacheBytes = 192 << 10;  // a block and the next fit a small second-level cache
  const i64 jobs = product.jobs.size(), panels = product.weight.panels();
  const bool reread = x.size[0] > kTileRows;
  i64 block = kMostPanels;
  while (block > kStrip / kPanel && ((reread && block * product.weight.panel_bytes() > kCacheBytes) ||
                                     jobs * panels < block * team.size))
    block /= 2;
  const i64 blocks = ceil_div(panels, block);
  team.share(jobs * blocks, [&](i64 task) {
    const i64 first = task % blocks * block;
    multiply_block<Format>(product, x, product.jobs[task / blocks], {first, std::min(panels, first + block)});
  });
}

#ifdef SPECLOOM_PAIR_DOT
inline View<BFloat16> round_inputs(const Floats& x, i64 columns, Team& team) {
  // The spare line keeps the rows of a tile out of each other's cache sets.
  const i64 rows = x.size[0], groups = x.size[1], stride = round_up(columns, 32) + 32;
  const View<BFloat16> rounded{reinterpret_cast<BFloat16*>(team.common_scratch(rows * groups * stride / 2)),
                               {rows, groups, columns},
                               {groups * stride, stride, 1}};
  team.share(rows * groups, [&](i64 task) {
    BFloat16* row = rounded.at(task / groups, task % groups);
    convert(row, x.at(task / groups, task % groups), columns);
    row[columns] = BFloat16();
  });
  return rounded;
}
#endif

// `tokens` is the size of the batch: below four, memory is the limit and nothing need be rounded.
inline void multiply(const Product& product, [[maybe_unused]] i64 tokens, Team& team) {
#ifdef SPECLOOM_PAIR_DOT
  if (product.weight.type == Type::kBFloat16 && tokens >= 4)
    return multiply_jobs<Paired>(product, round_inputs(product.x, product.weight.columns, team), team);
#endif
  with_type(product.weight.type,
            [&](auto type) { multiply_jobs<Widened<decltype(type)>>(product, product.x, team); });
}

// The work of reading a matrix and multiplying `rows` rows by it.
inline i64 product_work(const Weight& weight, i64 rows) {
  return weight.rows * weight.columns * (rows + 4) / 16;
}

struct Linear {
  Floats x;
  Weight weight;
  Floats bias, out;

  i64 work() const { return weight.count * product_work(weight, x.size[0]); }

  void run(Team& team) const {
    Product product{x, weight, bias, out};
    for (i64 matrix = 0; matrix < weight.count; matrix++) product.add(matrix, {0, x.size[0]}, matrix);
    multiply(product, x.size[0], team);
  }
};
