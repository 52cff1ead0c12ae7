#include "core/kernel.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <map>
#include <mutex>

#include "core/failure.h"

namespace jaxsplice {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::string, std::weak_ptr<Kernel>, std::less<>> kernels;
  size_t prune_at = 64;
};

Registry& registry() {
  static auto* registry = new Registry;  // Never destroyed: XLA's threads outlive static objects.
  return *registry;
}

// Reads a decimal integer and the separator after it.
int64_t take_integer(std::string_view& text) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc()) throw Failure("the call's attributes are malformed");
  text.remove_prefix(std::min<size_t>(end - text.data() + 1, text.size()));
  return value;
}

}  // namespace

Layout::Layout(std::vector<ArraySpec> arguments_in, std::vector<ArraySpec> results_in,
               Access access, std::shared_ptr<const ValueType> value)
    : arguments(std::move(arguments_in)),
      results(std::move(results_in)),
      access(access),
      value(std::move(value)) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    arrays.push_back({arguments[i], false, static_cast<int32_t>(i)});
    takes_batch |= arguments[i].takes_batch;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    const Array array{results[i], true, static_cast<int32_t>(i)};
    if (results[i].in_place < 0) {
      arrays.push_back(array);
    } else {
      arrays.at(results[i].in_place) = array;
      in_place = true;
    }
  }
}

Registration register_kernel(const std::string& key, std::shared_ptr<Kernel> kernel) {
  Registry& all = registry();
  std::lock_guard lock(all.mutex);
  all.kernels[key] = kernel;
  if (all.kernels.size() >= all.prune_at) {
    for (auto it = all.kernels.begin(); it != all.kernels.end();) {
      it = it->second.expired() ? all.kernels.erase(it) : std::next(it);
    }
    all.prune_at = 2 * all.kernels.size() + 64;
  }
  return {std::move(kernel)};
}

std::shared_ptr<Kernel> find_kernel(std::string_view key) {
  Registry& all = registry();
  std::lock_guard lock(all.mutex);
  const auto found = all.kernels.find(key);
  return found == all.kernels.end() ? nullptr : found->second.lock();
}

std::atomic<void (*)(std::string_view)> resolver{nullptr};

Statics::Statics(std::string_view encoded) : text_(encoded) {
  for (std::string_view rest = text_; !rest.empty();) {
    const char kind = rest.front();
    rest.remove_prefix(1);
    JsStatic value{take_integer(rest), 0.0, nullptr};
    if (kind == 'f') {
      std::memcpy(&value.real, &value.integer, sizeof(double));
    } else if (kind == 's') {
      if (static_cast<uint64_t>(value.integer) > rest.size()) {
        throw Failure("the call's attributes are malformed");
      }
      value.text = rest.data();
      rest.remove_prefix(value.integer);
    } else if (kind == 't') {
      if (static_cast<uint64_t>(value.integer) > rest.size()) {
        throw Failure("the call's attributes are malformed");
      }
      std::vector<int64_t>& entries = tuples_.emplace_back(value.integer);
      for (int64_t& entry : entries) entry = take_integer(rest);
      value.text = reinterpret_cast<const char*>(entries.data());
    }
    values_.push_back(value);
    ends_.push_back(text_.size() - rest.size());
  }
}

std::string_view Statics::encoded(size_t count) const {
  if (count > ends_.size()) return text_;
  return {text_.data(), count == 0 ? 0 : ends_[count - 1]};
}

// A call that states its sizes gets the build for them, if this process has one.
static std::shared_ptr<Kernel> kernel_of(const Xla& xla) {
  const std::string_view key = xla.attribute("key"), sizes = xla.attribute("sizes");
  const auto sized =
      sizes.empty() ? nullptr : find_kernel(std::string(key).append("/").append(sizes));
  if (sized) return sized;
  if (auto found = find_kernel(key)) return found;
  if (const auto resolve = resolver.load()) resolve(key);
  return find_kernel(key);
}

Site::Site(const Xla& xla)
    : name(xla.attribute("op")),
      kernel(kernel_of(xla)),
      statics(xla.attribute("statics")),
      object_type(xla.attribute("object")),
      is_awaited(!xla.attribute("report").empty() || !xla.attribute("awaited").empty()) {
  if (kernel == nullptr) {
    throw Failure(
        "this op is not loaded in this process, or was built from other source. Load the same "
        "library with js.native or js.load before running the program. If the program was "
        "exported by jaxsplice 0.1.0, or the source has been edited since, bind it to the library "
        "with: exported = js.relink(exported, lib)");
  }
  state = kernel->new_site_state();
  std::string_view text = xla.attribute("loops");
  loops = text.empty() ? 0 : static_cast<int32_t>(take_integer(text));
}

}  // namespace jaxsplice
