// What a matmul is asked to do. matmul.h chooses how.
#pragma once

#include <vector>

#include "../runtime/operands.h"
#include "tuning.h"

// Some rows of the input, times one matrix of a stack.
struct Job {
  i64 matrix;
  Range rows;  // of the output
  i64 group;   // the index on the middle axis of the input and the output
  Range columns;  // all of them, unless there are too few rows to stage the weights
};

// The panels of one task.
struct Block {
  i64 first;
  i64 count;
  i64 step;  // from each to the next
  i64 next;  // from the first to the first of the next task

  i64 panel(i64 index) const { return first + index * step; }
};

// Divides a matrix's panels into blocks of `size`. Memory delivers most to a few long streams, so each `depth`
// blocks in a row are interleaved: each of their panels then follows one of the block before.
struct Blocks {
  i64 panels;
  i64 size;
  i64 depth;

  i64 count() const { return ceil_div(panels, size); }

  Block operator[](i64 index) const {
    const i64 turn = index % depth;
    const i64 start = (index - turn) * size;
    const i64 held = std::min(depth * size, panels - start);
    const i64 step = ceil_div(held, size);
    return {start + turn, ceil_div(held - turn, step), step, turn + 1 < step ? 1 : held - turn};
  }
};

struct Matmul {
  Floats x;  // [T, groups, columns]
  Weight weight;
  Floats bias;  // [count, rows]
  Floats out;   // [R, groups, rows]
  std::vector<Job> jobs = {};
  const i64* sources = nullptr;   // [R]: the input row of each output row, if not the same
  const float* scales = nullptr;  // [R]
  bool from_cache = false;        // the inputs were rounded when they were stored, so int16 must not round again

  void add(i64 matrix, Range rows, i64 group) {
    for (i64 row = rows.begin; row < rows.end; row += kJobRows)
      jobs.push_back({matrix, {row, std::min(rows.end, row + kJobRows)}, group, {0, weight.columns}});
  }
};
