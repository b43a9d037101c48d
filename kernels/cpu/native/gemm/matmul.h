// Matmul: choosing a method, and dividing the work into tasks and tiles. Linear and Experts both call it.
#pragma once

#include "../runtime/thread_pool.h"
#include "int16_dot.h"
#include "int8_direct.h"
#include "int8_dot.h"
#include "plan.h"

#ifdef SPECLOOM_AMX
#include "amx_matmul.h"
#endif

// Multiplies one job's rows, from input column `first`, by the block of panels that `tile` describes.
// The first tile of rows reads the block from memory, and the others find it in cache.
template <class Format, class Input = typename Format::Input>
void multiply_block(const Matmul& matmul, const View<Input>& x, const Job& job, Block block, i64 first,
                    Tile<Input> tile) {
  const i64 tiles = ceil_div(job.rows.size(), Format::kRows);
  const i64 bytes = tile.panel_bytes;
  const i64 last = block.count - 1;
  const i64 width = last * kPanel + std::min<i64>(kPanel, matmul.weight.rows - block.panel(last) * kPanel);
  const char* const weights = tile.weights;
  const float* const factors = tile.factors;
  tile.panel_bytes = block.step * bytes;
  tile.spacing = block.step * kPanel;
  tile.out_stride = matmul.out.stride[0];
  tile.accumulate = first > job.columns.begin;
  // At this pace, prefetching covers one whole panel while one is multiplied.
  const i64 depth = tile.scheme ? round_up(matmul.weight.columns, kCodeBlock) : matmul.weight.columns;
  const i64 pace = 256 * bytes / depth;
  const i64 head = tile.factor_stride ? head_start(matmul.weight) : 0;
  const i64 slice = matmul.weight.panel_bytes / std::max<i64>(tiles, 1);  // of a stored panel, for each tile
  for (i64 index = 0, row = job.rows.begin; index < tiles; index++) {
    const i64 rows = ceil_div(job.rows.end - row, tiles - index);  // spread evenly over the tiles
    const i64 across = Format::vectors(rows) / kLanePanels;        // panels in this tile
    for (i64 r = 0; r < rows; r++) {
      tile.x[r] = x.at(matmul.sources ? matmul.sources[row + r] : row + r, job.group) + first;
      tile.scales[r] = matmul.scales ? matmul.scales[row + r] : 1;
    }
    // A lone tile prefetches just ahead of where it reads. Several tiles read this block from cache,
    // so they prefetch the next block instead, each taking an equal slice of every panel.
    if (tiles == 1)
      tile.ahead = {(tile.scheme ? tile.scheme->codes : 0) + head + kTileAhead, 256 * (bytes - head) / depth,
                    bytes, 0};
    else
      tile.ahead = {block.next * bytes + index * bytes / tiles, pace / tiles, 0, 0};
    for (i64 p = 0; p < block.count; p += across) {
      const i64 column = block.panel(p) * kPanel;
      const i64 to_next = p + across < block.count ? across * block.step : block.next - p * block.step;
      if (tiles == 1) tile.ahead.skip = (to_next - 1) * bytes;
      tile.weights = weights + p * tile.panel_bytes;
      if (tile.stored) {
        const i64 stored_bytes = matmul.weight.panel_bytes;
        tile.upcoming = {tile.stored + (block.count + p) * stored_bytes + index * across * slice,
                         ceil_div(8 * across * slice, tile.depth)};
      }
      tile.factors = factors + p * tile.factor_stride;
      tile.width = std::min(across * kPanel, width - p * kPanel);
      tile.bias = matmul.bias ? matmul.bias.at(job.matrix) + column : nullptr;
      tile.out = matmul.out.at(row, job.group) + column;
      with_constant<Format::kRows>(rows, [&](auto count) { multiply_tile<Format, count()>(tile); });
    }
    row += rows;
  }
}

// Calls body(job, block) for each job and block of panels, in parallel. A panel takes `bytes` of cache.
// With many rows a block takes about `room` bytes. With few, it is one tile wide, and its panels
// lie apart if the body reads them `in_place`.
template <class Format, class Body>
void parallel_for_blocks(const Matmul& matmul, i64 rows, i64 bytes, i64 room, bool in_place, ThreadPool& pool,
                         Body body) {
  const i64 jobs = matmul.jobs.size();
  const i64 panels = panel_count(matmul.weight);
  const i64 unit = Format::vectors(rows > 2 * Format::kRows ? Format::kRows : 1) / kLanePanels;
  const i64 least_tasks = kTasksPerThread * pool.threads;
  const i64 most =
      rows > 4 * Format::kRows ? std::min({room / bytes, jobs * panels / least_tasks, kMostBlockPanels}) : 0;
  Blocks blocks{panels, std::max(unit, most / unit * unit), 1};
  const i64 count = blocks.count();
  if (in_place && rows <= Format::kRows)
    blocks.depth = std::clamp<i64>(jobs * count / pool.threads, 1, kMostStreamPanels);
  pool.parallel_for(jobs * count, [&](i64 task) { body(matmul.jobs[task / count], blocks[task % count]); });
}

// Rewrites a panel in the cache, for a format that does not know how weights are stored.
struct Stager {
  void (*stage)(const Weight&, const char* panel, const float* factors, char* out) = nullptr;
  i64 bytes = 0;  // of a staged panel
  bool centred = true;
};

// Reads the weights as they are stored, unless there is a stager. The cache has room for one block and the
// prefetched next one.
template <class Format, class Input = typename Format::Input>
void multiply_in_place(const Matmul& matmul, const View<Input>& x, i64 rows, ThreadPool& pool,
                       Stager stager = {}) {
  const Weight& weight = matmul.weight;
  const i64 stride = Format::kStagesFactors ? factor_floats(weight) : 0;
  const i64 bytes = (stager.stage ? stager.bytes : weight.panel_bytes) + 2 * stride;
  const i64 room = cache_bytes() / 4;
  parallel_for_blocks<Format>(matmul, rows, bytes, room, !stager.stage, pool, [&](const Job& job, Block block) {
    const char* const stored = panel_at(weight, job.matrix, block.first);
    float* const factors = pool.own_scratch(block.count * (stride + stager.bytes / sizeof(float)));
    char* const staged = reinterpret_cast<char*>(factors + block.count * stride);
    for (i64 p = 0; p < block.count; p++) {
      const char* panel = panel_at(weight, job.matrix, block.panel(p));
      if (stride) read_factors(weight, panel, job.columns, factors + p * stride, stager.centred);
      if (stager.stage) stager.stage(weight, panel, factors + p * stride, staged + p * stager.bytes);
    }
    Tile<Input> tile{};
    tile.weights = stager.stage ? staged : stored;
    tile.panel_bytes = stager.stage ? stager.bytes : weight.panel_bytes;
    tile.stored = stager.stage ? stored : nullptr;
    tile.first = job.columns.begin;
    tile.depth = job.columns.end;
    tile.scheme = is_packed(weight) ? &weight.scheme : nullptr;
    tile.factors = factors;
    tile.factor_stride = stride;
    multiply_block<Format>(matmul, x, job, block, 0, tile);
  });
}

// Rounds the activations to the format's input type first.
template <class Format>
void multiply_rounded(const Matmul& matmul, i64 rows, ThreadPool& pool, Stager stager = {}) {
  using Input = typename Format::Input;
  const Floats& x = matmul.x;
  const i64 columns = matmul.weight.columns;
  const i64 groups = x.size[1];
  const i64 count = x.size[0] * groups;
  const i64 stride = Format::inputs(columns);
  const i64 floats = count * stride * sizeof(Input) / sizeof(float);
  const View<Input> rounded{reinterpret_cast<Input*>(pool.shared_scratch(floats)), {}, {groups * stride, stride, 1}};
  pool.team_for(count * columns).parallel_for(count, [&](i64 i) {
    Format::round(x.at(i / groups, i % groups), columns, rounded.at(i / groups, i % groups));
  });
  multiply_in_place<Format>(matmul, rounded, rows, pool, stager);
}

template <class T>
OUTLINED void widen_panel(const char* panel, Range columns, float* out) {
  for (i64 k = columns.begin; k < columns.end; k += 2, out += 2 * kPanel) {
    prefetch(panel, k * kPanel * sizeof(T) + kDecodeAhead);
    UNROLLED_FOR (int i = 0; i < 2 * kPanel; i += kLanes)
      store(out + i, Widened<T>::column(panel, k, i / kPanel, i % kPanel));
  }
}

// Decodes the weights to float32, a cache-sized piece at a time. The activations are not rounded.
inline void multiply_decoded(const Matmul& matmul, i64 rows, ThreadPool& pool) {
  const Weight& weight = matmul.weight;
  const i64 depth = rows <= kFewDecodedRows ? kDepthForFewRows : kDepthForManyRows;
  const i64 stride = factor_floats(weight);
  const i64 floats = depth * kPanel;
  const i64 room = cache_bytes() * 3 / 8;
  parallel_for_blocks<Cached>(matmul, rows, 4 * floats, room, false, pool, [&](const Job& job, Block block) {
    float* values = pool.own_scratch(block.count * (floats + stride));
    float* factors = values + block.count * floats;
    Tile<float> tile{};
    tile.weights = reinterpret_cast<const char*>(values);
    tile.panel_bytes = floats * sizeof(float);
    for (i64 first = job.columns.begin; first < job.columns.end; first += depth) {
      const Range columns{first, std::min(job.columns.end, first + depth)};
      for (i64 p = 0; p < block.count; p++) {
        const char* panel = panel_at(weight, job.matrix, block.panel(p));
        if (!is_packed(weight)) {
          with_type(weight.type,
                    [&](auto type) { widen_panel<decltype(type)>(panel, columns, values + p * floats); });
          continue;
        }
        if (first == job.columns.begin) read_factors(weight, panel, job.columns, factors + p * stride);
        decode_panel(weight, panel, factors + p * stride, columns, values + p * floats);
      }
      tile.depth = columns.size();
      multiply_block<Cached>(matmul, matmul.x, job, block, first, tile);
    }
  });
}

#ifdef SPECLOOM_BYTE_DOT
// A few rows decode the codes in registers. For more, those are staged, and all share the tiles of bytes.
template <class Decoder, int Run>
void multiply_in_runs(const Matmul& matmul, i64 rows, ThreadPool& pool) {
  constexpr int kCentre = kDot != Dot::kHalves || Decoder::kCentre == 128 ? 128 : Run == 32 ? 16 : 32;
  constexpr bool kBytes = Decoder::kCheap && Decoder::kWidth == 8;
  if (kBytes || rows <= (Decoder::kCheap ? kMostRowsForCheapCodes : kMostRowsForCostlyCodes))
    return multiply_rounded<Int8Dot<Decoder, Run>>(matmul, rows, pool);
  const i64 bytes = round_up(matmul.weight.columns, kCodeBlock) * kPanel;
#ifdef SPECLOOM_HALVES_DOT
  // Sums of small codes fit without centring, which spares an addition. The offsets take the centre instead.
  if constexpr (sums_fit(2 * Decoder::kCentre, Run) && Decoder::kCentre < 64)
    if (has_offsets(matmul.weight.scheme))
      return multiply_rounded<StagedInt8Dot<0, Run, true>>(matmul, rows, pool,
                                                           {unpack_codes<Decoder, 0>, bytes, false});
#endif
  const Stager stager{unpack_codes<Decoder, kCentre>, bytes};
  if (has_offsets(matmul.weight.scheme))
    return multiply_rounded<StagedInt8Dot<kCentre, Run, true>>(matmul, rows, pool, stager);
  multiply_rounded<StagedInt8Dot<kCentre, Run, false>>(matmul, rows, pool, stager);
}

#ifdef SPECLOOM_VNNI
// Returns whether the weight's scales are stored in one of these ways.
template <class Decoder, class... Scales>
bool multiply_directly(const Matmul& matmul, i64 rows, ThreadPool& pool) {
  const auto attempt = [&](auto tag) {
    using Format = typename decltype(tag)::Is;
    const bool fits = rows <= Format::kRows && Format::fits(matmul.weight.scheme);
    if (fits) multiply_rounded<Format>(matmul, rows, pool);
    return fits;
  };
  return (attempt(Tag<DirectInt8Dot<Decoder, Scales>>()) || ...);
}

// Each pair of a code and its scales takes code of its own, so only those of common files are listed.
template <class Decoder>
bool multiply_common(const Matmul& matmul, i64 rows, ThreadPool& pool) {
  if constexpr (!Decoder::kCheap)
    return false;
  else if constexpr (Decoder::kWidth == 8)
    return multiply_directly<Decoder, Float16Scales>(matmul, rows, pool);
  else if constexpr (Decoder::kWidth == 6)
    return multiply_directly<Decoder, ByteScales<false>>(matmul, rows, pool);
  else
    return multiply_directly<Decoder, Float16Scales, ByteScales<true>>(matmul, rows, pool);
}
#endif

template <class Decoder>
void multiply_integers(const Matmul& matmul, i64 rows, ThreadPool& pool) {
#ifdef SPECLOOM_VNNI
  if (multiply_common<Decoder>(matmul, rows, pool)) return;
#endif
  constexpr bool kLong = Decoder::kCheap ? Decoder::kGroup == 32 : sums_fit(Decoder::kCentre, 32);
  if constexpr (kLong)
    if (matmul.weight.scheme.group % 32 == 0) return multiply_in_runs<Decoder, 32>(matmul, rows, pool);
  if constexpr (!kLong || Decoder::kGroup == 16) multiply_in_runs<Decoder, 16>(matmul, rows, pool);
}
#endif

template <class Decoder>
void multiply_packed(const Matmul& matmul, i64 rows, ThreadPool& pool) {
#ifdef SPECLOOM_BYTE_DOT
  const Weight& weight = matmul.weight;
  constexpr bool kIntegers = Decoder::kCentre > 0;
  const bool bytes = kIntegers && weight.type != Type::kFloat32 && weight.scheme.group % Decoder::kGroup == 0;
#ifdef SPECLOOM_AMX
  // bfloat16 is finer than bytes are, but too coarse for a float16 model that would otherwise be exact.
  if (bytes ? rows >= kLeastRowsForAmxPacked : weight.type == Type::kBfloat16 && rows >= kLeastRowsForBf16Dot)
    return multiply_on_amx<PackedTiles<Decoder>>(matmul, pool);
#endif
#ifdef SPECLOOM_INT16_DOT
  if constexpr (Decoder::kCentre == 128)
    if (bytes && !has_offsets(weight.scheme) && rows >= kLeastRowsForInt16Codes)
      return multiply_rounded<Int16Dot>(matmul, rows, pool,
                                        {Int16Dot::stage_codes<Decoder>, Int16Dot::staged_bytes(weight.columns)});
#endif
  if constexpr (kIntegers) {
    const bool nibbles = kDot == Dot::kHalves && Decoder::kCentre == 128;
    if (bytes && (!nibbles || rows <= kMostRowsForNibbles))
      return multiply_integers<Decoder>(matmul, rows, pool);
  }
#endif
  multiply_decoded(matmul, rows, pool);
}

// `rows` is how many input rows one matrix typically gets. It decides the method.
inline void multiply(const Matmul& matmul, i64 rows, ThreadPool& pool) {
  const Weight& weight = matmul.weight;
  if (is_packed(weight))
    return with_decoder(weight.scheme,
                        [&](auto tag) { multiply_packed<typename decltype(tag)::Is>(matmul, rows, pool); });
#ifdef SPECLOOM_AMX
  if (weight.type == Type::kBfloat16 && rows >= kLeastRowsForBf16Dot)
    return multiply_on_amx<Bfloat16Tiles>(matmul, pool);
  if (weight.type == Type::kFloat16 && rows >= kLeastRowsForAmxFloat16)
    return multiply_on_amx<Float16Tiles>(matmul, pool);
#endif
#ifdef SPECLOOM_PAIR_DOT
  if (weight.type == Type::kBfloat16 && rows >= kLeastRowsForBf16Dot)
    return multiply_rounded<Bf16Dot>(matmul, rows, pool);
#endif
#ifdef SPECLOOM_INT16_DOT
  if (weight.type == Type::kBfloat16 && rows >= kLeastRowsForInt16Floats && !matmul.from_cache)
    return multiply_rounded<Int16Dot>(matmul, rows, pool,
                                      {Int16Dot::stage_bfloat16, Int16Dot::staged_bytes(weight.columns)});
#endif
  if (weight.type != Type::kFloat32 && rows >= kLeastRowsToDecode)
    return multiply_decoded(matmul, rows, pool);
  with_type(weight.type,
            [&](auto type) { multiply_in_place<Widened<decltype(type)>>(matmul, matmul.x, rows, pool); });
}

// Roughly the cycles that it takes to read a matrix and multiply `rows` rows by it.
inline i64 matmul_work(const Weight& weight, i64 rows) {
  return weight.rows * weight.columns * (rows + 4) / 16;
}
