#include "cpu/meeting.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <utility>

namespace jaxsplice::meeting {
namespace {

// Devices usually come within this of each other, and waking one that slept would cost as much.
constexpr std::chrono::microseconds kAwake(50);
constexpr std::chrono::milliseconds kAwaitAnswer(2);
constexpr double kIdleWork = 0.02;  // CPU time in each second.

std::chrono::seconds xla_timeout() {
  constexpr std::string_view kFlag = "--xla_cpu_collective_call_terminate_timeout_seconds=";
  const char* flags = std::getenv("XLA_FLAGS");
  const char* found = flags ? std::strstr(flags, kFlag.data()) : nullptr;
  const int given = found ? std::atoi(found + kFlag.size()) : 0;
  return std::chrono::seconds(given > 0 ? given : 60);
}

std::atomic<uint64_t> begun{0}, ended{0};  // Awaited calls.

std::atomic<bool> impossible{false};

// What the process has done so far.
struct Progress {
  bool is_idle_since(const Progress& earlier, std::chrono::seconds span) const {
    const double unrelated = earlier.bystanders ? *bystanders - *earlier.bystanders : 0;
    return begun == earlier.ended &&
           seconds - earlier.seconds - unrelated < kIdleWork * span.count();
  }

  std::optional<double> bystanders;
  uint64_t ended = meeting::ended, begun = meeting::begun;
  double seconds = static_cast<double>(std::clock()) / CLOCKS_PER_SEC;
};

struct Meeting {
  int32_t present = 0;
  std::atomic<bool> complete{false};
  bool abandoned = false;  // It then stays open, for any device that was only late.
  std::condition_variable changed;
};

// Python answers only once it has the GIL, which a long call may hold. A device that waited for it
// would be late for the collective, so a thread of its own asks.
template <class Answer>
std::shared_future<Answer> ask(Answer (*question)()) {
  std::packaged_task<Answer()> task(question);
  std::shared_future<Answer> answer = task.get_future();
  std::thread(std::move(task)).detach();
  return answer;
}

struct Registry {
  std::mutex mutex;
  // By run and group. A group has one at a time.
  std::map<std::pair<int64_t, int32_t>, std::shared_ptr<Meeting>> open;
};

Registry& registry() {
  static auto* registry = new Registry;  // Never destroyed: XLA's threads outlive static objects.
  return *registry;
}

}  // namespace

std::atomic<double (*)()> bystanders_seconds{[] { return 0.0; }};
std::atomic<bool (*)()> spans_processes{[] { return false; }};

bool attend(int64_t run, int32_t group, int32_t devices) {
  static const std::chrono::seconds timeout = xla_timeout();
  if (impossible) return true;
  std::unique_lock lock(registry().mutex);
  std::shared_ptr<Meeting>& entry = registry().open[{run, group}];
  if (entry == nullptr) entry = std::make_shared<Meeting>();
  const std::shared_ptr<Meeting> meeting = entry;
  if (meeting->abandoned) return false;
  if (++meeting->present == devices) {
    registry().open.erase({run, group});
    meeting->complete = true;
    lock.unlock();
    meeting->changed.notify_all();
    return true;
  }
  lock.unlock();
  for (const auto end = std::chrono::steady_clock::now() + kAwake;
       std::chrono::steady_clock::now() < end; std::this_thread::yield()) {
    if (meeting->complete) return true;
  }
  static const auto& distributed = *new auto(ask(spans_processes.load()));  // Like the registry.
  std::unique_lock asleep(registry().mutex);
  const auto is_over = [&] { return meeting->complete || meeting->abandoned; };
  const auto ends_before = [&](const auto& answer) {
    while (answer.wait_for(std::chrono::seconds(0)) != std::future_status::ready) {
      if (meeting->changed.wait_for(asleep, kAwaitAnswer, is_over)) return true;
    }
    return false;
  };
  if (ends_before(distributed)) return meeting->complete;
  if (distributed.get()) return impossible = true;
  for (Progress before; !meeting->changed.wait_for(asleep, timeout, is_over);) {
    const auto bystanders = ask(bystanders_seconds.load());
    if (ends_before(bystanders)) break;
    const Progress now{bystanders.get()};
    if (now.is_idle_since(before, timeout) && !is_over()) {
      meeting->abandoned = true;
      meeting->changed.notify_all();
    }
    before = now;
  }
  return meeting->complete;
}

Awaited::Awaited() { ++begun; }

Awaited::~Awaited() { ++ended; }

}  // namespace jaxsplice::meeting
