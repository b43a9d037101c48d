// The threads that run one launch together, and their scratch memory.
#pragma once

#include <atomic>
#include <cstdlib>
#include <exception>
#include <memory>
#include <new>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "operands.h"

// Memory that is kept between launches. Growing it loses its contents.
class Scratch {
 public:
  bool holds(i64 floats) const { return floats <= capacity_; }

  float* get(i64 floats) {
    if (!holds(floats)) {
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

// What the members of a team have in common.
struct Meeting {
  alignas(kLine) std::atomic<i64> next_task{0};
  alignas(kLine) std::atomic<int> arrived{0};
  alignas(kLine) std::atomic<int> round{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;  // the first
};

// One thread's handle on its team. All members make the same calls in the same order.
class Team {
 public:
  Team(int rank, int size, Meeting& meeting, Scratch* own, Scratch& common)
      : rank(rank), size(size), meeting_(meeting), own_(own), common_(common) {}

  const int rank, size;

  Team alone() const { return Team(0, 1, meeting_, own_, common_); }

  // A member that has thrown never arrives, so nobody goes on to read what it left undone.
  void barrier() {
    if (size == 1) return;
    const int round = meeting_.round.load();
    if (meeting_.arrived.fetch_add(1) == size - 1) {
      meeting_.arrived.store(0, std::memory_order_relaxed);
      meeting_.next_task.store(0, std::memory_order_relaxed);
      meeting_.round.store(round + 1);
      return;
    }
    wait([&] { return meeting_.round.load() != round; });
  }

  // body(begin, end) over [0, count), then a barrier. Runs start long, so that memory is read in
  // order, and shrink, so that a member whose core is slow or busy does not hold up the rest.
  template <class Body>
  void share_runs(i64 count, Body body) {
    if (size == 1) return body(i64(0), count);
    for (i64 begin = meeting_.next_task.load(); begin < count;) {
      const i64 end = begin + ceil_div(count - begin, 2 * size);
      if (!meeting_.next_task.compare_exchange_weak(begin, end)) continue;
      body(begin, end);
      begin = meeting_.next_task.load();
    }
    barrier();
  }

  // body(i) for each i in [0, count), then a barrier.
  template <class Body>
  void share(i64 count, Body body) {
    share_runs(count, [&](i64 begin, i64 end) {
      for (i64 i = begin; i < end; i++) body(i);
    });
  }

  // The same, handed out one at a time, for tasks of unequal size.
  template <class Body>
  void share_uneven(i64 count, Body body) {
    if (size == 1) return share(count, body);
    for (i64 i; (i = meeting_.next_task.fetch_add(1)) < count;) body(i);
    barrier();
  }

  float* own_scratch(i64 floats) { return own_[0].get(floats); }
  float* spare_scratch(i64 floats) { return own_[1].get(floats); }  // also its own

  float* common_scratch(i64 floats) {
    if (!common_.holds(floats)) {
      barrier();  // everyone has seen that it is too small
      if (rank == 0) common_.get(floats);
      barrier();
    }
    return common_.get(floats);
  }

  // body(team) on up to `threads` threads, the caller among them. Rethrows the first failure.
  template <class Body>
  static void gather(int threads, Body body) {
    // Each calling thread has a team of its own, so launches from different threads share nothing.
    static thread_local std::vector<Scratch> kept;
    if (int(kept.size()) <= 2 * threads) kept.resize(2 * threads + 1);
    Scratch* const scratch = kept.data();
    Meeting meeting;
    const auto guarded = [&](auto action) {
      try {
        action();
      } catch (...) {
        if (!meeting.failed.exchange(true)) meeting.failure = std::current_exception();
      }
    };
    const auto member = [&](int rank, int size) {
      Team team(rank, size, meeting, scratch + 1 + 2 * rank, scratch[0]);
      guarded([&] { body(team); });
    };
    if (threads == 1) {
      member(0, 1);
    } else {
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
      member(omp_get_thread_num(), omp_get_num_threads());
#else
      // A launch is a whole step, so starting threads for it costs little, and none is ever idle.
      std::vector<std::thread> others;
      guarded([&] {
        for (int rank = 1; rank < threads; rank++) others.emplace_back(member, rank, threads);
        member(0, threads);
      });
      for (std::thread& other : others) other.join();
#endif
    }
    if (meeting.failure) std::rethrow_exception(meeting.failure);
  }

 private:
  struct Abandoned {};

  template <class Condition>
  void wait(Condition done) {
    for (i64 spins = 0; !done(); spins++) {
      if (meeting_.failed.load()) throw Abandoned();
      if (spins > 1000) std::this_thread::yield();  // the member awaited may need this very core
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      __asm__ volatile("isb");
#endif
    }
  }

  Meeting& meeting_;
  Scratch *own_, &common_;
};
