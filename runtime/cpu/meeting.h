// Where the devices of a program wait for each other before they share a status.
//
// XLA ends the process if a device waits a minute at a collective, as it would for a slow shard.
// A meeting has no such limit. Like XLA's own wait it blocks its thread, and it stands in the
// program's order of collectives, so it needs no thread that the collective after it would not.
#pragma once

#include <atomic>
#include <cstdint>

namespace jaxsplice::meeting {

// Returns true once `devices` threads have come with the same `run` and `group`. A device that
// failed alone never comes, so all get false once the process has been idle for as long as XLA
// waits at a collective. Devices of several processes cannot meet, and get true at once.
bool attend(int64_t run, int32_t group, int32_t devices);

// Gives the CPU seconds of threads that are known to run no device, such as one that loads data.
// Their work does not keep the process from being idle. It is asked only after a long wait.
extern std::atomic<double (*)()> bystanders_seconds;

// Whether JAX spans several processes. It is asked once, when a device first has to wait.
extern std::atomic<bool (*)()> spans_processes;

// Marks a call that devices may be waiting for, which counts as work even while it sleeps.
class Awaited {
 public:
  Awaited();
  Awaited(const Awaited&) = delete;
  ~Awaited();
};

}  // namespace jaxsplice::meeting
