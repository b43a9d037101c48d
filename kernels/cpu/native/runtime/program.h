// The entry point: runs a list of operations on a thread pool.
//
// An operation is a struct that derives from its fields in abi.h, and has two methods:
//   work()      its rough cost in cycles
//   run(pool)   called on one thread, which divides the work through the pool
// row_wise.h describes a second form.
#pragma once

#include <array>
#include <cstdio>
#include <stdexcept>

#include "../gemm/write_rows.h"
#include "../ops/attention/attend.h"
#include "../ops/recurrent/convolve.h"
#include "../ops/experts.h"
#include "../ops/linear.h"
#include "../ops/lookup.h"
#include "../ops/norm.h"
#include "../ops/pointwise.h"
#include "../ops/recurrent/recurrence.h"
#include "../ops/attention/rotary.h"
#include "../ops/route.h"
#include "../ops/attention/compressed.h"
#include "../ops/ngram.h"
#include "../ops/attention/sparse.h"
#include "../ops/sampling.h"
#include "../ops/streams.h"
#include "ceilings.h"

struct Kind {
  i64 bytes;
  i64 (*work)(const void*);
  void (*run)(const void*, ThreadPool&);  // null for one that is row-wise, which has the next two
  Touched (*touched)(const void*);
  void (*run_row)(const void*, i64, ThreadPool&);
  Stretch (*weights)(const void*);  // null unless they are known before it runs
};

template <class Op, class = void>
constexpr bool kRowWise = false;
template <class Op>
constexpr bool kRowWise<Op, std::void_t<decltype(&Op::run_row)>> = true;

template <class Op>
constexpr Kind kind() {
  Kind made{};
  made.bytes = sizeof(Op);
  made.work = [](const void* op) { return static_cast<const Op*>(op)->work(); };
  if constexpr (std::is_same_v<Op, Linear>)
    made.weights = [](const void* op) { return static_cast<const Op*>(op)->weights(); };
  if constexpr (kRowWise<Op>) {
    made.touched = [](const void* op) { return static_cast<const Op*>(op)->touched(); };
    made.run_row = [](const void* op, i64 row, ThreadPool& pool) {
      static_cast<const Op*>(op)->run_row(row, pool);
    };
  } else {
    made.run = [](const void* op, ThreadPool& pool) { static_cast<const Op*>(op)->run(pool); };
  }
  return made;
}

template <class... Op>
constexpr std::array<Kind, sizeof...(Op)> kinds_of(OperationList<Op...>) {
  return {kind<Op>()...};
}

constexpr auto kKinds = kinds_of(Operations());

struct Call {
  const Kind& kind;
  const void* op;
  i64 work;
  Stretch weights;
  const Stretch* next_weights = nullptr;  // those of the first later call that has some

  bool row_wise() const { return !kind.run; }
  Touched touched() const { return kind.touched(op); }
};

// A record is the number of its kind, the size of its fields in bytes, and the fields.
inline std::vector<Call> read_records(const i64* records, i64 count) {
  std::vector<Call> calls;
  calls.reserve(count);
  for (i64 i = 0; i < count; i++, records += 2 + records[1] / 8) {
    if (records[0] >= i64(std::size(kKinds)) || kKinds[records[0]].bytes != records[1])
      throw std::runtime_error("the native kernels were built from other sources; reinstall specloom");
    const Kind& kind = kKinds[records[0]];
    calls.push_back({kind, records + 2, kind.work(records + 2), kind.weights ? kind.weights(records + 2) : Stretch{}});
  }
  for (i64 i = count - 1; i > 0; i--)
    calls[i - 1].next_weights = calls[i].weights.data ? &calls[i].weights : calls[i].next_weights;
  return calls;
}

// The end of the calls that run together with `first`.
inline const Call* end_of_group(const Call* first, const Call* limit) {
  constexpr int kMostFused = 8;
  const Call* end = first + 1;
  if (!first->row_wise() || first->touched().rows() == 1) return end;
  const auto fuses = [&](const Call& earlier) { return can_fuse(earlier.touched(), end->touched()); };
  while (end < limit && end - first < kMostFused && end->row_wise() && std::all_of(first, end, fuses)) end++;
  return end;
}

inline void run_group(const Call* first, const Call* end, const ThreadPool& pool) {
  i64 work = 0;
  for (const Call* call = first; call < end; call++) work += call->work;
  ThreadPool team = pool.team_for(work);
  if (!first->row_wise()) return first->kind.run(first->op, team);
  team.parallel_for(first->touched().rows(), [&](i64 row) {
    for (const Call* call = first; call < end; call++) call->kind.run_row(call->op, row, team);
  });
}

inline void run_calls(const std::vector<Call>& calls, int threads, i64 grain, double* seconds, Census* census) {
  i64 parallel_work = 0;
  for (const Call& call : calls) parallel_work += call.work >= grain ? call.work : 0;
  // Waking a thread costs as much as some tens of barriers, so a small program takes few.
  const int woken = ThreadPool::team_size(parallel_work, 32 * grain, threads);
  ThreadPool::launch(woken, grain, census, [&](const ThreadPool& pool) {
    const Call* const limit = calls.data() + calls.size();
    const Stretch* expected = nullptr;
    for (const Call* first = calls.data(); first < limit;) {
      const double start = seconds || census ? now() : 0;
      const Call* end = seconds ? first + 1 : end_of_group(first, limit);
      if (first->next_weights != expected) pool.expect(expected = first->next_weights);
      run_group(first, end, pool);
      if (seconds) seconds[first - calls.data()] = now() - start;
      if (census) census->seconds += now() - start;
      first = end;
    }
  });
}

// An operation gets one more thread for each `grain` cycles of its work. A failure fills `message`.
// `seconds`, unless null, gets the time of each operation, and none is then fused. `census` may be null too.
EXPORT int specloom_run(const i64* records, i64 count, int threads, i64 grain, double* seconds, Census* census,
                        char* message, i64 room) {
  try {
    run_calls(read_records(records, count), threads, grain, seconds, census);
    return int(Status::kDone);
  } catch (const BadIndex& bad) {
    std::snprintf(message, room, "%s %lld is outside [%lld, %lld)", bad.what, (long long)bad.value,
                  (long long)bad.low, (long long)bad.high);
    return int(Status::kBadIndex);
  } catch (const std::bad_alloc&) {
    std::snprintf(message, room, "the CPU kernels ran out of memory; use a smaller batch");
  } catch (const std::exception& error) {
    std::snprintf(message, room, "%s", error.what());
  }
  return int(Status::kNoResource);
}

// Calls `callback` once on each of up to `threads` threads of the pool. Python reads weights this way.
EXPORT int specloom_call_on_threads(void (*callback)(), int threads) {
  try {
    on_threads(threads, [&](int, int) { callback(); });
    return int(Status::kDone);
  } catch (const std::exception&) {  // a thread could not be started
    return int(Status::kNoResource);
  }
}

// Has each thread write first to the share of this zeroed memory that it starts on in a matmul. Where a
// machine has several memory nodes, the system then puts each page near the thread that reads it.
EXPORT int specloom_touch(volatile char* data, i64 bytes, int threads) {
  constexpr i64 kPage = 4096;
  try {
    on_threads(threads, [&](int thread, int team) {
      for (i64 at = bytes * thread / team; at < bytes * (thread + 1) / team; at += kPage) data[at] = 0;
    });
    return int(Status::kDone);
  } catch (const std::exception&) {
    return int(Status::kNoResource);
  }
}
