// Threads that outlive a launch. Each thread that calls the kernels has its own, so launches share nothing.
#pragma once

#include <chrono>
#include <thread>

#include "view.h"

#ifdef _OPENMP
#include <omp.h>
#else
#include <unistd.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>
#endif

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Spins at first, and then sleeps in short naps. It never yields: a busy neighbour would take a whole time slice.
template <class Condition>
void wait_until(Condition done) {
  constexpr double kSpinSeconds = 500e-6;
  constexpr int kSpinsBetweenClocks = 256;
  double start = 0;
  for (bool napping = false; !done();) {
    if (napping) {
      std::this_thread::sleep_for(std::chrono::microseconds(30));
      continue;
    }
    for (int spin = 0; spin < kSpinsBetweenClocks; spin++) {
      if (done()) return;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      __asm__ volatile("isb");
#endif
    }
    if (!start) start = now();
    napping = now() - start > kSpinSeconds;
  }
}

#ifndef _OPENMP
// They sleep between calls.
class Workers {
 public:
  ~Workers() {
    call(nullptr, threads_.size() + 1);
    for (std::thread& thread : threads_) thread.join();
  }

  bool survived() const { return process_ == getpid(); }  // none does, in a forked child

  // Calls body(1) to body(count - 1) on the workers, and body(0) here. With no body, the workers end.
  void call(std::function<void(int)> body, int count) {
    std::unique_lock lock(mutex_);
    while (int(threads_.size()) < count - 1)
      threads_.emplace_back(&Workers::serve, this, int(threads_.size()) + 1, round_);
    body_ = body;
    count_ = count;
    running_ = count - 1;
    round_++;
    lock.unlock();
    started_.notify_all();
    if (!body) return;
    body(0);
    lock.lock();
    ended_.wait(lock, [&] { return running_ == 0; });
  }

 private:
  void serve(int thread, i64 round) {
    std::unique_lock lock(mutex_);
    for (;;) {
      started_.wait(lock, [&] { return round_ != round; });
      round = round_;
      if (!body_) return;
      if (thread >= count_) continue;
      lock.unlock();
      body_(thread);
      lock.lock();
      if (--running_ == 0) ended_.notify_one();
    }
  }

  const pid_t process_ = getpid();
  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable started_;
  std::condition_variable ended_;
  std::function<void(int)> body_;
  int count_ = 0;
  int running_ = 0;
  i64 round_ = 0;
};

inline Workers& own_workers() {
  struct EndIfSurvived {
    void operator()(Workers* workers) const {
      if (workers->survived()) delete workers;
    }
  };
  static thread_local std::unique_ptr<Workers, EndIfSurvived> workers;
  if (!workers || !workers->survived()) workers.reset(new Workers);
  return *workers;
}
#endif

// Calls body(thread, count) once on each of up to `threads` threads. The caller is number 0. It must not throw.
template <class Body>
void on_threads(int threads, Body body) {
  if (threads == 1) return body(0, 1);
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  body(omp_get_thread_num(), omp_get_num_threads());
#else
  own_workers().call([&](int thread) { body(thread, threads); }, threads);
#endif
}
