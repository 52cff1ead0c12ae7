// The Python module `jaxsplice._runtime`. `make stub` writes its types from these definitions.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <thread>

#include "core/failure.h"
#include "core/objects.h"
#include "core/values.h"
#include "cpu/fence.h"
#include "cpu/handlers.h"
#include "cpu/meeting.h"
#include "cpu/narrowed.h"
#include "cpu/native.h"
#include "cpu/native_value.h"
#include "cuda/module.h"
#include "os/os.h"
#include "python/heap.h"
#include "python/host.h"
#include "python/host_value.h"
#include "python/interpreter.h"
#include "python/resolver.h"
#include "python/unstable.h"
#include "python/watchdog.h"

using namespace jaxsplice;
using namespace nb::literals;

namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using Objects = nb::typed<nb::tuple, nb::object, nb::ellipsis>;

template <class T>
T from_address(uintptr_t address) {
  return reinterpret_cast<T>(address);
}

template <class T>
nb::capsule capsule(T* pointer) {
  return nb::capsule(reinterpret_cast<void*>(pointer));
}

void define_handlers(nb::module_& m) {
  m.attr("site_type_id") = capsule(&site_type_id);
  m.attr("site_type_info") = capsule(&site_type_info);
  m.attr("instantiate_cpu") = capsule(instantiate_cpu);
  m.attr("execute_cpu") = capsule(execute_cpu);
  m.attr("fence_cpu") = capsule(fence_cpu);
}

// Python holds this in place of the pointer, so that the last owner need not have the GIL.
struct SharedValueType {
  std::shared_ptr<const ValueType> type;
};

void define_values(nb::module_& m) {
  nb::class_<SharedValueType>(m, "ValueType", "How the object behind a value is made and freed.");
  m.def(
      "native_value",
      [](std::string key, size_t arrays, size_t statics, uintptr_t construct, uintptr_t destroy,
         std::string lock_name) {
        return SharedValueType{
            make_native_value(std::move(key), arrays, statics, from_address<JsKernel>(construct),
                              from_address<JsKernel>(destroy), std::move(lock_name))};
      },
      "key"_a, nb::kw_only(), "arrays"_a, "statics"_a, "construct"_a, "destroy"_a, "lock_name"_a,
      "A C++ class. ValueType, in core/value_type.h, describes the options.");
  m.def(
      "host_value",
      [](std::string key, size_t arrays, nb::object construct, Objects settings) {
        return SharedValueType{make_host_value(std::move(key), arrays, construct, settings)};
      },
      "key"_a, nb::kw_only(), "arrays"_a, "construct"_a, "settings"_a,
      "A Python class. python/host_value.h describes the options.");
  nb::class_<ValueCacheState>(m, "ValueCacheState", "See `js.value_cache`.")
      .def_ro("max_objects", &ValueCacheState::max_objects)
      .def_ro("max_bytes", &ValueCacheState::max_bytes)
      .def_ro("objects", &ValueCacheState::objects)
      .def_ro("bytes", &ValueCacheState::bytes)
      .def_ro("hits", &ValueCacheState::hits)
      .def_ro("misses", &ValueCacheState::misses);
  m.def("bound_value_cache", bound_value_cache, "max_objects"_a.none(), "max_bytes"_a.none(),
        WithoutGil(), "Sets the bounds that are given, and evicts what is over them.");
  m.def("mask_value_hashes", mask_value_hashes, "mask"_a,
        "Keeps only these bits of each hash, so that a test can make values collide.");
}

void define_kernels(nb::module_& m) {
  nb::enum_<Access>(m, "Access", "What a kernel does to the object that it is a method of.")
      .value("NONE", Access::kNone)
      .value("READ", Access::kRead)
      .value("WRITE", Access::kWrite);
  nb::class_<ArraySpec>(m, "ArraySpec",
                        "An array argument or result, as its signature declares it.")
      .def(nb::init<int32_t, int32_t, bool, int32_t>(), "core_rank"_a, "itemsize"_a,
           "takes_batch"_a = false, "in_place"_a = -1);
  nb::class_<Layout>(m, "Layout", "The buffers of a kernel's custom call.")
      .def(
          "__init__",
          [](Layout* self, std::vector<ArraySpec> arguments, std::vector<ArraySpec> results,
             Access access, const SharedValueType* value) {
            new (self) Layout(std::move(arguments), std::move(results), access,
                              value ? value->type : nullptr);
          },
          "arguments"_a, "results"_a, "access"_a, "value"_a.none() = nb::none());
  nb::class_<Registration>(m, "Registration", "Keeps a kernel registered under its key.");

  m.def(
      "add_native",
      [](const std::string& key, const Layout& layout, uintptr_t function, uintptr_t data,
         const std::string& lock_name) {
        return register_kernel(
            key, std::make_shared<NativeKernel>(layout, from_address<JsKernel>(function),
                                                from_address<void*>(data), lock_name));
      },
      "key"_a, "layout"_a, "function"_a, "data"_a, "lock_name"_a,
      "Registers the compiled kernel at the address `function`.");

  using Axes = std::vector<std::pair<int32_t, int32_t>>;
  nb::class_<Supplied>(m, "Supplied", "One array of a narrowed kernel: see cpu/narrowed.h.")
      .def(nb::init<int32_t, Axes, int32_t, bool>(), "given"_a = -1, "sizes"_a = Axes(),
           "itemsize"_a = 0, "is_result"_a = false);
  m.def(
      "add_narrowed",
      [](const std::string& key, const Layout& layout, uintptr_t function,
         std::vector<Supplied> arrays, const std::string& lock_name) {
        return register_kernel(key, make_narrowed_kernel(layout, from_address<JsKernel>(function),
                                                         std::move(arrays), lock_name));
      },
      "key"_a, "layout"_a, "function"_a, "arrays"_a, "lock_name"_a,
      "Registers a compiled kernel that has more arrays than `layout` does.");
  m.def(
      "set_resolver",
      [](nb::typed<nb::callable, std::string(std::string)> resolve) {
        set_resolver(resolve.ptr());
      },
      "resolve"_a, "Sets the function that loads the code for a key, or says why it cannot.");

  m.def(
      "add_host",
      [](const std::string& key, const Layout& layout, nb::object function, Objects dtypes,
         std::vector<bool> fortran, Objects keyword_names, Objects keyword_values,
         nb::object checker, Objects settings, nb::object pool, bool out, bool copy, bool writable,
         bool returns_tuple, bool on_device) {
        release_pending();
        // Another program may have the same key. Replacing its kernel would orphan the key if this
        // one were dropped first.
        if (auto kernel = find_kernel(key)) return Registration{std::move(kernel)};
        return register_kernel(
            key, make_host_kernel(layout, {function, dtypes, std::move(fortran), keyword_names,
                                           keyword_values, checker, settings, pool, out, copy,
                                           writable, returns_tuple, on_device}));
      },
      "key"_a, nb::kw_only(), "layout"_a, "function"_a, "dtypes"_a, "fortran"_a, "keyword_names"_a,
      "keyword_values"_a, "checker"_a, "settings"_a, "pool"_a.none(), "out"_a, "copy"_a,
      "writable"_a, "returns_tuple"_a, "on_device"_a,
      "Registers a Python function. HostFunction, in python/host.h, describes the options.");
}

void define_objects(nb::module_& m) {
  nb::enum_<Reading>(m, "Reading", "A time on the clock by which writes are marked.")
      .value("NOW", Reading::kNow)
      .value("LAST_WRITE", Reading::kLastWrite)
      .value("WATCH", Reading::kWatch)
      .value("SEEN", Reading::kSeen);
  m.def(
      "add_clock",
      [](const std::string& key, const Layout& layout, Reading reading) {
        return register_kernel(key, make_clock_kernel(layout, reading));
      },
      "key"_a, "layout"_a, "reading"_a, "Registers a function that reads that clock.");
  m.def(
      "invoke",
      [](uintptr_t function, const std::string& statics, uintptr_t address,
         const std::string& lock_name) {
        try {
          return reinterpret_cast<uintptr_t>(invoke(from_address<JsKernel>(function),
                                                    Statics(statics), from_address<void*>(address),
                                                    lock_name));
        } catch (const Failure& failure) {
          throw std::runtime_error(printable(failure.what()));
        }
      },
      "function"_a, "statics"_a = "", "address"_a = 0, "lock_name"_a = "", WithoutGil(),
      "Runs a constructor or a destructor, and gives the object's address.");
  m.def(
      "add_object",
      [](const ObjectId& id, std::string type, uintptr_t address) {
        add_object(id, std::move(type), from_address<void*>(address));
      },
      "id"_a, "type"_a, "address"_a, "Lets method calls find an object by its id.");
  m.def("remove_object", remove_object, "id"_a, WithoutGil(),
        "Waits for the calls that are using an object. Later ones fail.");
}

void define_interpreter(nb::module_& m) {
  m.def(
      "repoint_array",
      [](nb::handle array, uintptr_t data, nb::handle owner) {
        repoint_array(array.ptr(), from_address<void*>(data), owner.ptr());
      },
      "array"_a, "data"_a, "owner"_a, "Points a NumPy view at other memory, which `owner` holds.");
  m.def(
      "any_borrowed",
      [](nb::typed<nb::list, nb::object> values) {
        for (nb::handle value : values) {
          if (is_borrowed(value.ptr())) return true;
        }
        return false;
      },
      "values"_a, "Whether any of these is a NumPy array that its owner can still change.");
  m.def(
      "find_instances", [](Objects types) { return find_instances(types); }, "types"_a,
      "Each object of these types, and how many references to it the collector cannot see.");
  m.def(
      "hash_of_thread",
      [](unsigned long ident) {
        std::thread::id id;
        static_assert(sizeof id == sizeof ident, "both hold a pthread_t");
        std::memcpy(static_cast<void*>(&id), &ident, sizeof id);
        return static_cast<int64_t>(std::hash<std::thread::id>()(id));
      },
      "ident"_a, "What C++ gives as the hash of the thread that has this `ident`.");
  meeting::bystanders_seconds = watchdog::python_seconds;
  meeting::spans_processes = watchdog::spans_processes;
  m.def(
      "call_awaited",
      [](nb::callable function, nb::tuple arguments) {
        const meeting::Awaited awaited;
        return nb::tuple(function(*arguments));
      },
      "function"_a, "arguments"_a, "Calls a function for which devices wait even while it sleeps.");
  m.def("set_watchdog", watchdog::set_callbacks, "may_stop"_a, "report_if_stuck"_a,
        "python_seconds"_a, "spans_processes"_a,
        "Sets what the watchdog thread asks. python/watchdog.h describes each.");
  m.def("wait_for_inspection", watchdog::wait_for_inspection,
        "Waits until the watchdog has let go of a host function's variables.");
  m.def("release_pending", release_pending, "Lets go of the Python functions of dropped kernels.");
  m.def("close_interpreter", close_interpreter, WithoutGil(),
        "Waits for running host calls, and makes later ones fail.");
  m.def("fail_at_exit", os::fail_at_exit, "Makes the exit status 1, if it would have been 0.");
}

}  // namespace

NB_MODULE(_runtime, m) {
  if (!import_numpy()) throw nb::python_error();
  unstable::find_functions();
  // JAX's caches hold compiled programs, and so their kernels, past the interpreter's exit.
  nb::set_leak_warnings(false);
  define_handlers(m);
  define_values(m);
  define_kernels(m);
  define_objects(m);
  define_interpreter(m);
  cuda::define(m);
}
