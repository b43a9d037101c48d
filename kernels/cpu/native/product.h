// Matrix products, cut into tiles and shared among a team. Linear and Experts both end up here.
#pragma once

#include <unistd.h>

#include "rounded.h"
#include "team.h"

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
    constexpr i64 kJobRows = 576;
    for (i64 row = rows.begin; row < rows.end; row += kJobRows)
      jobs.push_back({matrix, {row, std::min(rows.end, row + kJobRows)}, group});
  }
};

// Of a core's second-level cache.
inline i64 cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const i64 bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (bytes > 0) return std::clamp<i64>(bytes, 256 << 10, 2 << 20);
#endif
  return 512 << 10;
}

// One job's rows, from input column `first`, times a block of panels that `tile` describes. The
// block comes from memory for the first tile of rows, and from cache for the others.
template <class Format, class Input = typename Format::Input>
void multiply_block(const Product& product, const View<Input>& x, const Job& job, Range panels, i64 first,
                    Tile<Input> tile) {
  constexpr i64 kAhead = 768;  // bytes
  const i64 tiles = ceil_div(job.rows.size(), Format::kRows), bytes = tile.panel_bytes;
  const i64 last_column = std::min(product.weight.rows, panels.end * kPanel);
  const char* const weights = tile.weights;
  const float* const factors = tile.factors;
  tile.out_stride = product.out.stride[0];
  tile.accumulate = first > 0;
  const i64 pace = 256 * bytes / (tile.scheme ? round_up(tile.depth, kCodeBlock) : tile.depth);
  for (i64 index = 0, row = job.rows.begin; index < tiles; index++) {
    const i64 rows = ceil_div(job.rows.end - row, tiles - index),
              across = Format::vectors(rows) / kLanePanels;
    for (i64 r = 0; r < rows; r++) {
      tile.x[r] = x.at(product.sources ? product.sources[row + r] : row + r, job.group) + first;
      tile.scales[r] = product.scales ? product.scales[row + r] : 1;
    }
    // A lone tile fetches just ahead of itself. Several each fetch a share of the next block.
    if (tiles == 1)
      tile.ahead = {(tile.scheme ? tile.scheme->codes : 0) + kAhead, pace, bytes, (across - 1) * bytes};
    else
      tile.ahead = {panels.size() * bytes + index * bytes / tiles, pace / tiles, 0, 0};
    for (i64 p = 0, column = panels.begin * kPanel; column < last_column;
         p += across, column += across * kPanel) {
      tile.weights = weights + p * bytes;
      tile.factors = factors + p * tile.factor_stride;
      tile.width = std::min(across * kPanel, last_column - column);
      tile.bias = product.bias ? product.bias.at(job.matrix) + column : nullptr;
      tile.out = product.out.at(row, job.group) + column;
      with_constant<Format::kRows>(rows, [&](auto count) { multiply_tile<Format, count()>(tile); });
    }
    row += rows;
  }
}

// body(job, panels) for blocks of panels. With many rows a block takes about `room` bytes, where each
// panel takes `bytes`; with few it is one tile wide.
template <class Format, class Body>
void share_blocks(const Product& product, i64 rows, i64 bytes, i64 room, Team& team, Body body) {
  const i64 jobs = product.jobs.size(), panels = product.weight.panels();
  const i64 unit = Format::vectors(rows > 2 * Format::kRows ? Format::kRows : 1) / kLanePanels;
  const i64 least_tasks = 4 * team.size;
  const i64 most =
      rows > 4 * Format::kRows ? std::min({room / bytes, jobs * panels / least_tasks, i64(16)}) : 0;
  const i64 block = std::max(unit, most / unit * unit), blocks = ceil_div(panels, block);
  team.share(jobs * blocks, [&](i64 task) {
    const i64 first = task % blocks * block;
    body(product.jobs[task / blocks], Range{first, std::min(panels, first + block)});
  });
}

// With the weights as they lie in memory. A block and the next fit the cache.
template <class Format, class Input = typename Format::Input>
void multiply_in_place(const Product& product, const View<Input>& x, i64 rows, Team& team) {
  const Weight& weight = product.weight;
  const i64 stride = factor_floats(weight), room = cache_bytes() / 4;
  share_blocks<Format>(
      product, rows, weight.panel_bytes + 2 * stride, room, team, [&](const Job& job, Range panels) {
        Tile<Input> tile{};
        tile.weights = weight.panel(job.matrix, panels.begin);
        tile.panel_bytes = weight.panel_bytes;
        tile.depth = weight.columns;
        if (weight.packed()) {
          float* factors = team.own_scratch(panels.size() * stride);
          for (i64 p = 0; p < panels.size(); p++)
            read_factors(weight, tile.weights + p * weight.panel_bytes, factors + p * stride);
          tile.scheme = &weight.scheme, tile.factors = factors, tile.factor_stride = stride;
        }
        multiply_block<Format>(product, x, job, panels, 0, tile);
      });
}

template <class Format>
void multiply_rounded(const Product& product, i64 rows, Team& team) {
  using Input = typename Format::Input;
  const Floats& x = product.x;
  const i64 columns = product.weight.columns, groups = x.size[1], count = x.size[0] * groups;
  const i64 stride = Format::inputs(columns), floats = count * stride * sizeof(Input) / sizeof(float);
  // A lone row is rounded by every thread, which is quicker than waiting for one.
  const bool shared = count > 1;
  float* scratch = shared ? team.common_scratch(floats) : team.spare_scratch(floats);
  const View<Input> rounded{reinterpret_cast<Input*>(scratch), {}, {groups * stride, stride, 1}};
  const auto round = [&](i64 i) {
    Format::round(x.at(i / groups, i % groups), columns, rounded.at(i / groups, i % groups));
  };
  if (shared)
    team.share(count, round);
  else if (count)
    round(0);
  multiply_in_place<Format>(product, rounded, rows, team);
}

template <class T>
OUTLINED void widen_panel(const char* panel, Range columns, float* out) {
  for (i64 k = columns.begin; k < columns.end; k += 2, out += 2 * kPanel) {
    prefetch(panel, k * kPanel * sizeof(T) + kDecodeAhead);
    UNROLLED_FOR (int i = 0; i < 2 * kPanel; i += kLanes)
      store(out + i, Widened<T>::column(panel, k, i / kPanel, i % kPanel));
  }
}

// With a piece of the weights at a time decoded to float32, so nothing is rounded. For few rows a
// piece fits the first-level cache, and for many the second.
inline void multiply_decoded(const Product& product, i64 rows, Team& team) {
  const Weight& weight = product.weight;
  const i64 depth = rows <= 32 ? 96 : 512, stride = factor_floats(weight);
  const i64 floats = depth * kPanel, room = cache_bytes() * 3 / 8;
  share_blocks<Cached>(product, rows, 4 * floats, room, team, [&](const Job& job, Range panels) {
    float *values = team.own_scratch(panels.size() * (floats + stride)),
          *factors = values + panels.size() * floats;
    Tile<float> tile{};
    tile.weights = reinterpret_cast<const char*>(values);
    tile.panel_bytes = floats * sizeof(float);
    for (i64 first = 0; first < weight.columns; first += depth) {
      const Range columns{first, std::min(weight.columns, first + depth)};
      for (i64 p = 0; p < panels.size(); p++) {
        const char* panel = weight.panel(job.matrix, panels.begin + p);
        if (!weight.packed()) {
          with_type(weight.type,
                    [&](auto type) { widen_panel<decltype(type)>(panel, columns, values + p * floats); });
          continue;
        }
        if (first == 0) read_factors(weight, panel, factors + p * stride);
        decode_panel(weight, panel, factors + p * stride, columns, values + p * floats);
      }
      tile.depth = columns.size();
      multiply_block<Cached>(product, product.x, job, panels, first, tile);
    }
  });
}

template <Code C>
void multiply_packed(Codes<C>, const Product& product, i64 rows, Team& team) {
#ifdef SPECLOOM_BYTE_DOT
  if constexpr (C != Code::kE4m3) {
    const Weight& weight = product.weight;
    // Two nibbles take as long as a float, so with many rows there is nothing to gain by rounding.
    const bool gains = !Rounded<C>::kNibbles || rows <= 16;
    if (weight.type != Type::kFloat32 && weight.scheme.group % Rounded<C>::kRun == 0 && gains)
      return multiply_rounded<Rounded<C>>(product, rows, team);
  }
#endif
  multiply_decoded(product, rows, team);
}

// `rows` is how many a matrix typically gets. It decides how they are multiplied.
inline void multiply(const Product& product, i64 rows, Team& team) {
  const Weight& weight = product.weight;
  if (weight.packed())
    return with_codes(weight.scheme.code, [&](auto codes) { multiply_packed(codes, product, rows, team); });
#ifdef SPECLOOM_PAIR_DOT
  // Below four rows memory is the limit, and nothing need be rounded.
  if (weight.type == Type::kBFloat16 && rows >= 4) return multiply_rounded<Paired>(product, rows, team);
#endif
  // With many rows, widening each weight once is worth the trip through the cache.
  if (weight.type != Type::kFloat32 && rows >= 128) return multiply_decoded(product, rows, team);
  with_type(weight.type,
            [&](auto type) { multiply_in_place<Widened<decltype(type)>>(product, product.x, rows, team); });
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
