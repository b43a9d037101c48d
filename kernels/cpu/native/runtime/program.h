// The entry point: runs a list of operations on a thread pool.
//
// An operation is a struct that derives from its fields in abi.h, and has two methods:
//   work()      its rough cost in cycles
//   run(pool)   called by every thread of the pool; it ends in a barrier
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
#include "../ops/streams.h"
#include "ceilings.h"

struct Kind {
  i64 bytes;
  i64 (*work)(const void*);
  void (*run)(const void*, ThreadPool&);
};

template <class Op>
constexpr Kind kind() {
  return {sizeof(Op), [](const void* op) { return static_cast<const Op*>(op)->work(); },
          [](const void* op, ThreadPool& pool) { static_cast<const Op*>(op)->run(pool); }};
}

template <class... Op>
constexpr std::array<Kind, sizeof...(Op)> kinds_of(OperationList<Op...>) {
  return {kind<Op>()...};
}

constexpr auto kKinds = kinds_of(Operations());

struct Call {
  const Kind& kind;
  const void* op;
  bool parallel;  // otherwise the first thread runs it alone
};

// A record is the number of its kind, the size of its fields in bytes, and the fields.
inline void run_records(const i64* records, i64 count, int threads, i64 grain, double* seconds) {
  std::vector<Call> calls;
  calls.reserve(count);
  i64 parallel_work = 0;
  for (i64 i = 0; i < count; i++, records += 2 + records[1] / 8) {
    if (records[0] >= i64(std::size(kKinds)) || kKinds[records[0]].bytes != records[1])
      throw std::runtime_error("the native kernels were built from other sources; reinstall specloom");
    const Kind& kind = kKinds[records[0]];
    const i64 work = kind.work(records + 2);
    calls.push_back({kind, records + 2, work >= grain});
    if (work >= grain) parallel_work += work;
  }
  // Waking the threads costs as much as some tens of barriers, so a small program stays on one.
  ThreadPool::launch(parallel_work >= 32 * grain ? threads : 1, [&](ThreadPool& pool) {
    ThreadPool serial = pool.serial();
    bool after_barrier = true;  // a parallel operation ends in one, and a serial one does not
    double last = seconds ? now() : 0;
    for (const Call& call : calls) {
      if (call.parallel && !after_barrier) pool.barrier();
      if (call.parallel)
        call.kind.run(call.op, pool);
      else if (pool.thread == 0)
        call.kind.run(call.op, serial);
      after_barrier = call.parallel;
      if (seconds && pool.thread == 0) {
        const double elapsed = now() - last;
        seconds[&call - calls.data()] = elapsed;
        last += elapsed;
      }
    }
  });
}

// An operation with less work than `grain` is left to one thread. `seconds`, unless null, gets each one's
// time. A failure fills `message`.
EXPORT int specloom_run(const i64* records, i64 count, int threads, i64 grain, double* seconds, char* message,
                        i64 room) {
  try {
    run_records(records, count, threads, grain, seconds);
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
    ThreadPool::launch(threads, [&](ThreadPool&) { callback(); });
    return int(Status::kDone);
  } catch (const std::exception&) {  // a thread could not be started
    return int(Status::kNoResource);
  }
}
