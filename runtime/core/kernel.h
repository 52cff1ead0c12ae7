// Kernels, the registry that finds them by key, and the places in a program that call them.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "core/value_type.h"
#include "core/xla.h"
#include "jaxsplice/abi.h"

namespace jaxsplice {

// One array argument or result, as its signature declares it.
struct ArraySpec {
  int32_t core_rank;
  int32_t itemsize;
  bool takes_batch;  // Declared with `...`.
  int32_t in_place;  // For a result, the argument that it updates, or -1.
};

// What a kernel does to the object whose handle follows its arguments.
enum class Access { kNone, kRead, kWrite };

// A custom call's operands are the arguments, then a method's handle; its results are the declared
// ones. Any further operand or result, such as a token, is there only to order the call.
// Every argument and result has the same number of batch axes, of size 1 where it is shared.
struct Layout {
  Layout(std::vector<ArraySpec> arguments, std::vector<ArraySpec> results, Access access,
         std::shared_ptr<const ValueType> value = nullptr);

  // An entry of JsCall::arrays, and the buffer behind it.
  struct Array {
    ArraySpec spec;
    bool is_result;
    int32_t index;
  };

  std::vector<ArraySpec> arguments, results;
  Access access;
  std::shared_ptr<const ValueType> value;  // For a method of a value.
  std::vector<Array> arrays;
  bool takes_batch = false;
  bool in_place = false;
};

struct Call;
class ObjectLock;

// What a kind of kernel remembers of one place that calls it.
struct SiteState {
  virtual ~SiteState() = default;
};

// A function that the runtime can run over a batch: compiled for the CPU or a GPU, or in Python.
class Kernel {
 public:
  explicit Kernel(Layout layout) : layout(std::move(layout)) {}
  virtual ~Kernel() = default;
  // Runs every item, or throws Failure.
  virtual void run(const Call& call) const = 0;
  virtual std::unique_ptr<SiteState> new_site_state() const { return nullptr; }
  // Whether it works on a GPU's memory, in the order of XLA's stream.
  virtual bool is_on_device() const { return false; }

  const Layout layout;
};

// Keeps a kernel registered.
struct Registration {
  std::shared_ptr<Kernel> kernel;
};

// The registry does not own a kernel: its op does, and so does each compiled program that calls it.
Registration register_kernel(const std::string& key, std::shared_ptr<Kernel> kernel);
std::shared_ptr<Kernel> find_kernel(std::string_view key);

// An exported program may name code that nothing in this process has lowered, and so built. The
// resolver then gets one chance to register it, and throws Failure if it knows why it cannot.
extern std::atomic<void (*)(std::string_view key)> resolver;

// Static values, decoded from the text that `encode_statics` writes in Python.
class Statics {
 public:
  explicit Statics(std::string_view encoded);
  Statics(const Statics&) = delete;
  const JsStatic* data() const { return values_.data(); }
  // The text of the first `count` values, or of all if there are fewer.
  std::string_view encoded(size_t count) const;

 private:
  std::string text_;
  std::vector<JsStatic> values_;
  std::vector<std::vector<int64_t>> tuples_;  // What `values_` points at, besides `text_`.
  std::vector<size_t> ends_;                  // Of each in the text.
};

// One custom call in a compiled program. XLA owns it, so the kernel outlives queued work.
struct Site {
  // Reads the call's attributes. Throws Failure if this process does not have the kernel.
  explicit Site(const Xla& xla);

  std::string name;
  std::shared_ptr<Kernel> kernel;
  Statics statics;
  // With `...`: how many leading batch axes are looped over, because a shared argument has them.
  int32_t loops;
  std::string object_type;  // For a method: its class and sizes.
  bool is_awaited;          // Whether other devices may wait for it, to share a failure.

  mutable std::atomic<bool> may_have_large_results{true};
  // For a method of a value: the hash of the last one, and whether the one before had it too.
  mutable std::atomic<uint64_t> last_value_hash{0};
  mutable std::atomic<bool> value_repeats{false};
  std::unique_ptr<SiteState> state;
};

// One run of a site, with its buffers.
struct Call {
  const Site& site;
  Xla xla;
  XLA_FFI_Buffer* const* arguments;
  XLA_FFI_Buffer* const* results;
  void* self = nullptr;  // For a method: its object.
  ObjectLock* lock = nullptr;

  const XLA_FFI_Buffer& buffer(const Layout::Array& array) const {
    return *(array.is_result ? results : arguments)[array.index];
  }
};

inline int64_t product(const int64_t* begin, const int64_t* end) {
  int64_t total = 1;
  for (; begin != end; ++begin) total *= *begin;
  return total;
}

inline size_t bytes_of(const XLA_FFI_Buffer& buffer, const ArraySpec& spec) {
  return product(buffer.dims, buffer.dims + buffer.rank) * spec.itemsize;
}

}  // namespace jaxsplice
