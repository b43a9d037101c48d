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
