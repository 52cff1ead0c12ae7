#include "core/objects.h"

#include <mutex>
#include <unordered_map>

#include "core/failure.h"

namespace jaxsplice {

struct Object {
  std::string type;
  void* self;
  bool removed = false;
  uint32_t writes = 0;
  std::shared_mutex mutex;
  std::mutex turnstile;  // A waiting write holds it, so that a stream of reads cannot starve it.
};

namespace {

struct Hash {
  size_t operator()(const ObjectId& id) const { return (uint64_t{id[0]} << 32) ^ id[3]; }
};

struct Registry {
  std::mutex mutex;
  std::unordered_map<ObjectId, std::shared_ptr<Object>, Hash> objects;
};

Registry& registry() {
  static auto* registry = new Registry;  // Never destroyed: XLA's threads outlive static objects.
  return *registry;
}

std::shared_ptr<Object> find(const ObjectId& id) {
  std::lock_guard lock(registry().mutex);
  const auto found = registry().objects.find(id);
  return found == registry().objects.end() ? nullptr : found->second;
}

[[noreturn]] void throw_not_live() {
  throw Failure(
      "the handle names no live object. The object was closed, or the handle was altered, restored "
      "from a file, or made by another process");
}

}  // namespace

void add_object(const ObjectId& id, std::string type, void* self) {
  auto object = std::make_shared<Object>();
  object->type = std::move(type);
  object->self = self;
  std::lock_guard lock(registry().mutex);
  registry().objects[id] = std::move(object);
}

void remove_object(const ObjectId& id) {
  const std::shared_ptr<Object> object = find(id);
  if (object == nullptr) return;
  {
    std::lock_guard lock(registry().mutex);
    registry().objects.erase(id);
  }
  std::lock_guard lock(object->mutex);
  object->removed = true;
}

ObjectLock::ObjectLock(const ObjectId& id, const std::string& type, Access access)
    : object_(find(id)), access_(access) {
  if (object_ == nullptr) throw_not_live();
  if (object_->type != type) {
    throw Failure("the handle names an object of another class, or with other sizes");
  }
  {
    std::lock_guard queue(object_->turnstile);
    access == Access::kWrite ? object_->mutex.lock() : object_->mutex.lock_shared();
  }
  if (object_->removed) {
    unlock();
    throw_not_live();
  }
  if (access == Access::kWrite) ++object_->writes;
}

ObjectLock::~ObjectLock() { unlock(); }

void ObjectLock::unlock() {
  access_ == Access::kWrite ? object_->mutex.unlock() : object_->mutex.unlock_shared();
}

void* ObjectLock::self() const { return object_->self; }

uint32_t ObjectLock::writes() const { return object_->writes; }

std::shared_ptr<Kernel> make_write_count_kernel(Layout layout) {
  struct WriteCount : Kernel {
    using Kernel::Kernel;
    void run(const Call& call) const override {
      *static_cast<uint32_t*>(call.results[0]->data) = call.writes;
    }
  };
  return std::make_shared<WriteCount>(std::move(layout));
}

}  // namespace jaxsplice
