#include "cuda/threads.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "os/os.h"

namespace jaxsplice::cuda {
namespace {

// Starts a thread whenever a task finds none idle, up to one for each core.
class Pool {
 public:
  const int64_t size = os::cores();

  void schedule(XLA_FFI_Task* task, void* data) {
    std::lock_guard lock(mutex_);
    if (idle_ <= tasks_.size() && started_ < size) {
      std::thread([this] { serve(); }).detach();
      ++started_;
    }
    tasks_.push_back({task, data});
    waiting_.notify_one();
  }

 private:
  void serve() {
    for (std::unique_lock lock(mutex_);;) {
      ++idle_;
      waiting_.wait(lock, [this] { return !tasks_.empty(); });
      --idle_;
      const auto [task, data] = tasks_.front();
      tasks_.pop_front();
      lock.unlock();
      task(data);
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable waiting_;
  std::deque<std::pair<XLA_FFI_Task*, void*>> tasks_;
  size_t idle_ = 0;
  int64_t started_ = 0;
};

Pool& pool() {
  static auto* pool = new Pool;  // Never destroyed: its threads run to the end.
  return *pool;
}

}  // namespace

ThreadedFrame::ThreadedFrame(const XLA_FFI_CallFrame& frame) : api_(*frame.api), frame_(frame) {
  frame_.api = &api_;
  api_.XLA_FFI_ThreadPool_NumThreads = [](XLA_FFI_ThreadPool_NumThreads_Args* args) {
    *args->num_threads = pool().size;
    return static_cast<XLA_FFI_Error*>(nullptr);
  };
  api_.XLA_FFI_ThreadPool_Schedule = [](XLA_FFI_ThreadPool_Schedule_Args* args) {
    try {
      pool().schedule(args->task, args->data);
    } catch (...) {
      args->task(args->data);  // XLA's own pool may also run a task on the calling thread.
    }
    return static_cast<XLA_FFI_Error*>(nullptr);
  };
}

}  // namespace jaxsplice::cuda
