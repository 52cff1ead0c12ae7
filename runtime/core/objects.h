// The live resources, found by the id that a program passes as an array.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <shared_mutex>
#include <string>

#include "core/kernel.h"

namespace jaxsplice {

using ObjectId = std::array<uint32_t, 4>;

struct Object;

// The registry only points at `self`; whoever adds an object destroys it, after removing it.
void add_object(const ObjectId& id, std::string type, void* self);
// Waits for the calls that are using the object. Later ones fail.
void remove_object(const ObjectId& id);

// Finds an object and holds its lock: shared for a read, exclusive for a write. Throws Failure.
class ObjectLock {
 public:
  ObjectLock(const ObjectId& id, const std::string& type, Access access);
  ObjectLock(const ObjectLock&) = delete;
  ~ObjectLock();
  void* self() const;
  // How many writes have begun on the object. It wraps around.
  uint32_t writes() const;

 private:
  void unlock();

  std::shared_ptr<Object> object_;
  Access access_;
};

// A method of any object, which gives its count of writes.
std::shared_ptr<Kernel> make_write_count_kernel(Layout layout);

}  // namespace jaxsplice
