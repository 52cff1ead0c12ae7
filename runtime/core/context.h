// The JsContext that a native kernel receives on the CPU.
#pragma once

#include <atomic>
#include <string>

#include "core/workspace.h"
#include "core/xla.h"
#include "jaxsplice/abi.h"

namespace jaxsplice {

class ObjectLock;

class Context : public JsContext {
 public:
  explicit Context(Xla xla, ObjectLock* lock = nullptr);
  Context(const Context&) = delete;

  static Context& of(JsContext* context) { return *static_cast<Context*>(context); }
  const Xla& xla() const { return xla_; }
  bool took_scratch() const { return took_scratch_.load(std::memory_order_relaxed); }
  void release_workspace() { workspace_.release(); }
  // What the kernel reported. Call these once every thread has left the kernel.
  std::string failure() const;
  [[noreturn]] void throw_failure() const;

 private:
  static void record(JsContext* context, const char* type, const char* message);
  static int widen(JsContext* context, const uint32_t* ids, int64_t count, void** selves);

  Xla xla_;
  ObjectLock* lock_;  // Of a method's object.
  std::atomic<bool> failed_{false}, took_scratch_{false};
  std::string failure_;
  Workspace workspace_;
};

}  // namespace jaxsplice
