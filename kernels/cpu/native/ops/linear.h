// A matmul with each matrix of a stack, which is usually a stack of one.
#pragma once

#include "../gemm/matmul.h"

struct Linear : LinearFields {
  i64 work() const { return weight.count * matmul_work(weight, x.size[0]); }

  void run(ThreadPool& pool) const {
    Matmul matmul{x, weight, bias, out};
    for (i64 matrix = 0; matrix < weight.count; matrix++) matmul.add(matrix, {0, x.size[0]}, matrix);
    multiply(matmul, x.size[0], pool);
  }
};
