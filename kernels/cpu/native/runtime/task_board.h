// How one thread, the leader, hands the tasks of a loop to the others.
//
// A loop's tasks are divided into equal shares, one for each thread of its team. A thread runs its own share in
// order, so it reads the same weights at every step. It then steals from the others, so a slow core does less.
// The leader waits for tasks and not for threads, so a thread that is late holds up nobody.
#pragma once

#include <atomic>
#include <exception>
#include <memory>

#include "idle_prefetch.h"
#include "threads.h"

constexpr int kMostThreads = 4095;
constexpr i64 kMostTasks = (1 << 27) - 1;  // in one loop

// All that a thread needs to claim tasks. It is one word, so nobody can see parts of two loops.
struct Loop {
  std::uint64_t number : 24;  // from 1, within a launch
  std::uint64_t team : 12;    // 0 ends the launch
  std::uint64_t singly : 1;   // whether there is one share, whose tasks are claimed one at a time
  std::uint64_t tasks : 27;

  int shares() const { return singly ? 1 : int(team); }
  Range share(int index) const { return {i64(tasks) * index / shares(), i64(tasks) * (index + 1) / shares()}; }
};

class TaskBoard {
 public:
  using Call = void (*)(void* body, i64 begin, i64 end);

  explicit TaskBoard(int threads) : threads_(threads), shares_(new Share[threads]) {}

  // For the leader. Threads that wait will prefetch this, which must outlive the launch.
  void expect(const Stretch* next) { next_.store(next, std::memory_order_relaxed); }

  // For the leader. It returns once every task has run, and rethrows the first failure.
  void run(i64 tasks, int team, bool singly, Call call, void* body) {
    Loop loop{};
    loop.number = ++loops_;
    loop.team = team;
    loop.singly = singly;
    loop.tasks = tasks;
    issued_ += tasks;
    call_ = call;
    body_ = body;
    current_.store(loop, std::memory_order_release);
    const auto ended = [&] { return finished_.load(std::memory_order_acquire) == issued_; };
    take_part(loop, 0, ended);
    wait_for(ended, 0, leader_);
    if (failed_.load()) std::rethrow_exception(failure_);
  }

  void close() {
    Loop last{};
    last.number = ++loops_;
    current_.store(last, std::memory_order_release);
  }

  // For each other thread. It returns after `close`.
  void serve(int thread) {
    Loop loop{};
    const auto ended = [&] { return current_.load(std::memory_order_relaxed).number != loop.number; };
    IdlePrefetch prefetch;
    do {
      wait_for(ended, thread, prefetch);
      loop = current_.load(std::memory_order_acquire);
      if (thread < int(loop.team)) take_part(loop, thread, ended);
    } while (loop.team);
  }

 private:
  struct Claimed {
    std::uint32_t loop;  // under an earlier number, nothing is claimed yet
    std::uint32_t tasks;
  };

  struct alignas(kLine) Share {
    std::atomic<Claimed> claimed{Claimed{}};
  };

  template <class Ended>
  void wait_for(Ended ended, int thread, IdlePrefetch& prefetch) const {
    wait_until([&] {
      if (ended()) return true;
      prefetch.step(next_.load(std::memory_order_relaxed), thread, threads_);
      return false;
    });
  }

  template <class Ended>
  void take_part(Loop loop, int thread, Ended ended) {
    for (int turn = 0; turn < loop.shares() && !(turn && ended()); turn++) {
      const int index = (thread + turn) % loop.shares();
      i64 done = 0;
      for (Range tasks; (tasks = claim(loop, index)).size(); done += tasks.size()) attempt(tasks);
      if (done) finished_.fetch_add(done, std::memory_order_release);
    }
  }

  // Nothing, if the share is used up or the loop has ended.
  Range claim(Loop loop, int index) {
    constexpr int kSlowest = 3;  // a core this many times slower than the rest still holds up nobody
    const Range share = loop.share(index);
    std::atomic<Claimed>& claimed = shares_[index].claimed;
    for (Claimed seen = claimed.load(); seen.loop <= loop.number;) {
      const i64 begin = share.begin + (seen.loop == loop.number ? seen.tasks : 0);
      if (begin == share.end) break;
      const i64 end = begin + (loop.singly ? 1 : ceil_div(share.end - begin, kSlowest));
      const Claimed next{std::uint32_t(loop.number), std::uint32_t(end - share.begin)};
      if (claimed.compare_exchange_weak(seen, next)) return {begin, end};
    }
    return {0, 0};
  }

  // The loop cannot end while these are claimed, so `call_` and `body_` are still its own.
  void attempt(Range tasks) {
    try {
      if (!failed_.load(std::memory_order_relaxed)) call_(body_, tasks.begin, tasks.end);
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  alignas(kLine) std::atomic<Loop> current_{Loop{}};
  Call call_ = nullptr;
  void* body_ = nullptr;
  std::atomic<bool> failed_{false};
  const int threads_;
  const std::unique_ptr<Share[]> shares_;
  alignas(kLine) std::atomic<const Stretch*> next_{nullptr};
  alignas(kLine) std::atomic<i64> finished_{0};  // tasks, of every loop so far
  alignas(kLine) i64 issued_ = 0;
  int loops_ = 0;
  IdlePrefetch leader_;
  std::exception_ptr failure_;
};
