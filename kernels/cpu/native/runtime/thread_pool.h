// The thread pool that runs one launch, and its scratch memory.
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

// What the threads of a pool synchronise through.
struct PoolState {
  alignas(kLine) std::atomic<i64> next_task{0};
  alignas(kLine) std::atomic<int> arrived{0};
  alignas(kLine) std::atomic<int> round{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;  // the first exception that any thread threw
};

// One thread's handle on the pool. Every thread must make the same calls in the same order.
class ThreadPool {
 public:
  ThreadPool(int thread, int threads, PoolState& state, Scratch* own, Scratch& shared)
      : thread(thread), threads(threads), state_(state), own_(own), shared_(shared) {}

  const int thread;  // this thread's number, from 0
  const int threads;

  // A pool of this thread alone.
  ThreadPool serial() const { return ThreadPool(0, 1, state_, own_, shared_); }

  // A thread that has thrown never arrives. The others then throw too, and so never read its unfinished work.
  void barrier() {
    if (threads == 1) return;
    const int round = state_.round.load();
    if (state_.arrived.fetch_add(1) == threads - 1) {
      state_.arrived.store(0, std::memory_order_relaxed);
      state_.next_task.store(0, std::memory_order_relaxed);
      state_.round.store(round + 1);
      return;
    }
    wait([&] { return state_.round.load() != round; });
  }

  // Calls body(begin, end) on ranges that cover [0, count), then waits at a barrier.
  // The first ranges are long, so that memory is read in order.
  // Later ones shrink, so that a slow thread does not hold up the rest.
  template <class Body>
  void parallel_for_ranges(i64 count, Body body) {
    if (threads == 1) return body(i64(0), count);
    for (i64 begin = state_.next_task.load(); begin < count;) {
      const i64 end = begin + ceil_div(count - begin, 2 * threads);
      if (!state_.next_task.compare_exchange_weak(begin, end)) continue;
      body(begin, end);
      begin = state_.next_task.load();
    }
    barrier();
  }

  // Calls body(i) for each i in [0, count), then waits at a barrier.
  template <class Body>
  void parallel_for(i64 count, Body body) {
    parallel_for_ranges(count, [&](i64 begin, i64 end) {
      for (i64 i = begin; i < end; i++) body(i);
    });
  }

  // The same, but a thread claims one task at a time. This suits tasks of unequal size.
  template <class Body>
  void parallel_for_dynamic(i64 count, Body body) {
    if (threads == 1) return parallel_for(count, body);
    for (i64 i; (i = state_.next_task.fetch_add(1)) < count;) body(i);
    barrier();
  }

  // Two separate buffers that only this thread uses.
  float* own_scratch(i64 floats) { return own_[0].get(floats); }
  float* spare_scratch(i64 floats) { return own_[1].get(floats); }

  // One buffer for the whole pool. Every thread must ask for the same size.
  float* shared_scratch(i64 floats) {
    if (!shared_.holds(floats)) {
      barrier();  // everyone has seen that it is too small
      if (thread == 0) shared_.get(floats);
      barrier();
    }
    return shared_.get(floats);
  }

  // Calls body(pool) on up to `threads` threads, the caller among them. Rethrows the first failure.
  template <class Body>
  static void launch(int threads, Body body) {
    // Each calling thread has a pool of its own, so launches from different threads share nothing.
    // The first buffer is for the whole pool, and each thread has two of the rest.
    static thread_local std::vector<Scratch> kept;
    if (int(kept.size()) <= 2 * threads) kept.resize(2 * threads + 1);
    Scratch* const scratch = kept.data();
    PoolState state;
    const auto guarded = [&](auto action) {
      try {
        action();
      } catch (...) {
        if (!state.failed.exchange(true)) state.failure = std::current_exception();
      }
    };
    const auto work_as = [&](int thread, int count) {
      ThreadPool pool(thread, count, state, scratch + 1 + 2 * thread, scratch[0]);
      guarded([&] { body(pool); });
    };
    if (threads == 1) {
      work_as(0, 1);
    } else {
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
      work_as(omp_get_thread_num(), omp_get_num_threads());
#else
      // Without OpenMP the threads are started for each call, and end with it.
      std::vector<std::thread> others;
      guarded([&] {
        for (int thread = 1; thread < threads; thread++) others.emplace_back(work_as, thread, threads);
        work_as(0, threads);
      });
      for (std::thread& other : others) other.join();
#endif
    }
    if (state.failure) std::rethrow_exception(state.failure);
  }

 private:
  struct Abandoned {};

  template <class Condition>
  void wait(Condition done) {
    for (i64 spins = 0; !done(); spins++) {
      if (state_.failed.load()) throw Abandoned();
      if (spins > 1000) std::this_thread::yield();  // the thread that is awaited may need this very core
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      __asm__ volatile("isb");
#endif
    }
  }

  PoolState& state_;
  Scratch* own_;
  Scratch& shared_;
};
