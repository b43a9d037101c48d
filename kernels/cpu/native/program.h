// The entry point: runs a list of operations on one team of threads.
//
// An operation is a struct with work(), its rough cost in cycles, and run(team), which every member
// of the team calls and which ends in a barrier.
#pragma once

#include <cstdio>
#include <stdexcept>

#include "attend.h"
#include "ceilings.h"
#include "convolve.h"
#include "experts.h"
#include "lookup.h"
#include "norm.h"
#include "pointwise.h"
#include "recurrence.h"
#include "rotary.h"
#include "route.h"
#include "transpose.h"

struct Kind {
  i64 bytes;
  i64 (*work)(const void*);
  void (*run)(const void*, Team&);
};

template <class Op>
constexpr Kind kind() {
  return {sizeof(Op), [](const void* op) { return static_cast<const Op*>(op)->work(); },
          [](const void* op, Team& team) { static_cast<const Op*>(op)->run(team); }};
}

// In the order of the table in records.py.
constexpr Kind kKinds[] = {
    kind<Activate>(), kind<Add>(),     kind<Angles>(), kind<Attend>(), kind<Convolve>(),  kind<DeltaRule>(),
    kind<Embed>(),    kind<Experts>(), kind<Gather>(), kind<Limit>(),  kind<Linear>(),    kind<Norm>(),
    kind<Reorder>(),  kind<Rotate>(),  kind<Route>(),  kind<Scan>(),   kind<WritePages>()};

struct Call {
  const Kind& kind;
  const void* op;
  bool shared;
};

// A record is the number of its kind, the size of its fields in bytes, and the fields.
inline void run_records(const i64* records, i64 count, int threads, i64 grain, double* seconds) {
  std::vector<Call> calls;
  calls.reserve(count);
  i64 shared_work = 0;
  for (i64 i = 0; i < count; i++, records += 2 + records[1] / 8) {
    if (records[0] >= i64(std::size(kKinds)) || kKinds[records[0]].bytes != records[1])
      throw std::runtime_error("the native kernels were built from other sources; reinstall specloom");
    const Kind& kind = kKinds[records[0]];
    const i64 work = kind.work(records + 2);
    calls.push_back({kind, records + 2, work >= grain});
    if (work >= grain) shared_work += work;
  }
  // Waking threads costs some tens of barriers.
  Team::gather(shared_work >= 32 * grain ? threads : 1, [&](Team& team) {
    Team alone = team.alone();
    bool together = true;
    double last = seconds ? now() : 0;
    for (const Call& call : calls) {
      if (call.shared && !together) team.barrier();
      if (call.shared)
        call.kind.run(call.op, team);
      else if (team.rank == 0)
        call.kind.run(call.op, alone);
      together = call.shared;
      if (seconds && team.rank == 0) last += seconds[&call - calls.data()] = now() - last;
    }
  });
}

enum Status { kDone, kBadIndex, kNoResource };

// An operation with less work than `grain` is left to one thread. `seconds`, unless null, gets each one's
// time. A failure fills `message`.
EXPORT int specloom_run(const i64* records, i64 count, int threads, i64 grain, double* seconds, char* message,
                        i64 room) {
  try {
    run_records(records, count, threads, grain, seconds);
    return kDone;
  } catch (const BadIndex& bad) {
    std::snprintf(message, room, "%s %lld is outside [%lld, %lld)", bad.what, (long long)bad.value,
                  (long long)bad.low, (long long)bad.high);
    return kBadIndex;
  } catch (const std::bad_alloc&) {
    std::snprintf(message, room, "the CPU kernels ran out of memory; use a smaller batch");
  } catch (const std::exception& error) {
    std::snprintf(message, room, "%s", error.what());
  }
  return kNoResource;
}
