// What an operation uses to divide its work, and its scratch memory.
#pragma once

#include <cstdlib>
#include <new>

#include "operands.h"
#include "task_board.h"

// Memory that is kept between launches. Growing it loses its contents.
class Scratch {
 public:
  float* get(i64 floats) {
    if (floats > capacity_) {
      const i64 bytes = round_up(floats * sizeof(float), kLine);
      void* larger = nullptr;
      if (posix_memalign(&larger, kLine, bytes)) throw std::bad_alloc();
      data_.reset(static_cast<float*>(larger));
      capacity_ = floats;
    }
    return data_.get();
  }

 private:
  struct Free {
    void operator()(float* data) const { std::free(data); }
  };
  std::unique_ptr<float, Free> data_;
  i64 capacity_ = 0;
};

// What some number of threads would make of a launch. One thread finds it out, by timing each loop.
struct Census {
  double seconds;           // of the whole launch
  double parallel_seconds;  // in loops that would be divided
  double longest_shares;    // what those loops would take with a core for each thread, in seconds
  double loops;             // each ends in a barrier
  double tasks;
};

// An operation's `run` is called on one thread, the leader. Only the bodies of its loops run on the others.
class ThreadPool {
 public:
  const int threads;  // the team that its loops are divided among

  // The same pool, with no more threads than `work` cycles can keep busy.
  ThreadPool team_for(i64 work) const {
    return ThreadPool(team_size(work, grain_, threads), grain_, board_, census_, depth_);
  }

  // For the body of a loop that runs another operation. It has one thread, and other scratch memory.
  ThreadPool nested() const { return ThreadPool(1, grain_, nullptr, nullptr, 1); }

  // Calls body(begin, end) on ranges that cover [0, count), and returns when all have ended.
  template <class Body>
  void parallel_for_ranges(i64 count, Body body) const {
    divide(count, false, body);
  }

  // Calls body(i) for each i in [0, count).
  template <class Body>
  void parallel_for(i64 count, Body body) const {
    divide(count, false, each_of(body));
  }

  // The same, but threads claim one task at a time, in order. This suits tasks of unequal size.
  template <class Body>
  void parallel_for_dynamic(i64 count, Body body) const {
    divide(count, true, each_of(body));
  }

  // What a later operation will read, for idle threads to prefetch. It must outlive the launch.
  void expect(const Stretch* next) const {
    if (board_) board_->expect(next);
  }

  // Two separate buffers of the calling thread. A loop's body must ask for them itself.
  float* own_scratch(i64 floats) const { return scratch(0).get(floats); }
  float* spare_scratch(i64 floats) const { return scratch(1).get(floats); }

  // A buffer that the leader takes before a loop, for every thread to use.
  float* shared_scratch(i64 floats) const { return scratch(2).get(floats); }

  // The same, for an operation that calls a matmul, which takes the other.
  float* outer_scratch(i64 floats) const { return scratch(3).get(floats); }

  // One more thread for each `grain` cycles.
  static int team_size(i64 work, i64 grain, int most) {
    return grain ? std::min<i64>(1 + work / grain, most) : most;
  }

  // Calls body(pool) as the leader of up to `threads` threads. With a census, no other thread is woken.
  template <class Body>
  static void launch(int threads, i64 grain, Census* census, Body body) {
    threads = std::min(threads, kMostThreads);
    if (threads == 1 || census) return body(ThreadPool(threads, grain, nullptr, census, 0));
    TaskBoard board(threads);
    std::exception_ptr failure;
    on_threads(threads, [&](int thread, int count) {
      if (thread) return board.serve(thread);
      try {
        body(ThreadPool(count, grain, &board, nullptr, 0));
      } catch (...) {
        failure = std::current_exception();
      }
      board.close();
    });
    if (failure) std::rethrow_exception(failure);
  }

 private:
  ThreadPool(int threads, i64 grain, TaskBoard* board, Census* census, int depth)
      : threads(threads), grain_(grain), board_(board), census_(census), depth_(depth) {}

  template <class Body>
  static auto each_of(Body& body) {
    return [&body](i64 begin, i64 end) {
      for (i64 i = begin; i < end; i++) body(i);
    };
  }

  // Each body is compiled once, whichever way it is run.
  template <class Body>
  void divide(i64 count, bool singly, Body body) const {
    const auto call = [](void* given, i64 begin, i64 end) { (*static_cast<Body*>(given))(begin, end); };
    dispatch(count, singly, call, &body);
  }

  OUTLINED void dispatch(i64 count, bool singly, TaskBoard::Call call, void* body) const {
    const int team = std::min<i64>(threads, count);
    if (team <= 1 || count > kMostTasks) return call(body, 0, count);
    if (!census_) return board_->run(count, team, singly, call, body);
    const double start = now();
    call(body, 0, count);
    const double seconds = now() - start;
    census_->parallel_seconds += seconds;
    census_->longest_shares += seconds * ceil_div(count, team) / count;
    census_->loops++;
    census_->tasks += count;
  }

  Scratch& scratch(int index) const {
    static thread_local Scratch kept[2][4];
    return kept[depth_][index];
  }

  const i64 grain_;
  TaskBoard* const board_;
  Census* const census_;
  const int depth_;  // 1 if nested
};
