#include "core/context.h"

#include "core/failure.h"
#include "core/objects.h"
#include "core/parallel.h"
#include "core/scratch.h"

namespace jaxsplice {

Context::Context(Xla xla, ObjectLock* lock) : xla_(xla), lock_(lock) {
  fail = record;
  parallel_for = [](JsContext* self, int64_t count, int64_t grain, JsRange body, void* closure) {
    return jaxsplice::parallel_for(of(self).xla_, count, grain, body, closure);
  };
  threads = [](JsContext* self) { return of(self).xla_.threads(); };
  scratch = [](JsContext* self, size_t bytes) {
    if (!of(self).took_scratch()) of(self).took_scratch_.store(true, std::memory_order_relaxed);
    return scratch::take(bytes);
  };
  scratch_mark = [](JsContext*) { return scratch::mark(); };
  scratch_release = [](JsContext*, size_t mark) { scratch::release(mark); };
  device = [](JsContext* self) { return of(self).xla_.device(); };
  stream = nullptr;
  workspace = [](JsContext* self, size_t bytes) { return of(self).workspace_.take(bytes); };
  objects = widen;
}

int Context::widen(JsContext* context, const uint32_t* ids, int64_t count, void** selves) {
  try {
    ObjectLock* lock = of(context).lock_;
    if (lock == nullptr) throw Failure("only a method can reach other objects");
    lock->widen(reinterpret_cast<const ObjectId*>(ids), count, selves);
    return 0;
  } catch (const std::exception& error) {
    record(context, "", error.what());
    return 1;
  }
}

void Context::record(JsContext* context, const char* type, const char* message) {
  Context& self = of(context);
  if (self.failed_.exchange(true)) return;
  try {
    self.failure_ = type ? type : "";
    if (message && *message) self.failure_.append(type && *type ? ": " : "").append(message);
  } catch (...) {
    self.failure_.clear();
  }
}

std::string Context::failure() const {
  return failure_.empty() ? "the kernel failed without a message" : failure_;
}

void Context::throw_failure() const { throw Failure(failure()); }

}  // namespace jaxsplice
