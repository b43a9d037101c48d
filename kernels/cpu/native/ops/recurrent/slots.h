// Restoring and saving recurrent state. kernels/ops/recurrent.py describes the protocol.
#pragma once

#include "../../runtime/operands.h"

constexpr i64 kMostCarried = 32;  // rows

// Whether every sequence is one row, from a slot to a slot, with nothing else to save.
inline bool only_decodes(const Batch& batch) {
  if (batch.rows != batch.sequences) return false;
  for (i64 i = 0; i < batch.rows; i++) {
    const Range rows = rows_of(batch, i);
    if (rows.begin != i || rows.size() != 1 || batch.save_slots[i] != kNone) return false;
    if (batch.source_slots[i] == kNone || batch.target_slots[i] == kNone) return false;
  }
  return true;
}

// Runs one sequence: restore(slot or kNone) once, then advance(rows) on runs of at most kMostCarried rows.
// It calls save(slot) after each row that has a save slot, and for the target slot at the end.
template <class Restore, class Advance, class Save>
void carry(const Batch& batch, i64 sequence, i64 slots, Restore restore, Advance advance, Save save) {
  const Range rows = rows_of(batch, sequence);
  const i64 target = checked("slot", batch.target_slots[sequence], kNone, slots);
  restore(checked("slot", batch.source_slots[sequence], kNone, slots));
  for (i64 begin = rows.begin, end = begin + 1; end <= rows.end; end++) {
    const i64 slot = checked("slot", batch.save_slots[end - 1], kNone, slots);
    if (slot == kNone && end < rows.end && end - begin < kMostCarried) continue;
    advance(Range{std::exchange(begin, end), end});
    if (slot != kNone) save(slot);
  }
  if (target != kNone) save(target);
}
