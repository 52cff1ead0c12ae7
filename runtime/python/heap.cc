#include "python/heap.h"

#include <string_view>
#include <unordered_map>
#include <unordered_set>

#if PY_VERSION_HEX < 0x030C0000
#include <internal/pycore_frame.h>
#endif

namespace jaxsplice {
namespace {

class Search {
 public:
  explicit Search(nb::tuple types) : types_(std::move(types)) {}

  // Counts the caller's own reference to `root`, and those that `root` holds.
  void start_at(PyObject* root) {
    if (is_wanted(Py_TYPE(root))) ++references[root];
    pending_.push_back(root);
    follow_pending();
  }

  // The same for a running function's variable.
  void start_at_variable(PyObject* value) {
    visit(value, this);
    follow_pending();
  }

  // Makes a value, or the items of a list or tuple, seem to have a reference that is not seen.
  void mark_in_use(PyObject* value) {
    const bool is_sequence = PyList_CheckExact(value) || PyTuple_CheckExact(value);
    PyObject** items = is_sequence ? PySequence_Fast_ITEMS(value) : &value;
    for (Py_ssize_t i = 0; i < (is_sequence ? Py_SIZE(value) : 1); ++i) {
      if (is_wanted(Py_TYPE(items[i]))) references[items[i]] -= 2;
    }
  }

  std::unordered_map<PyObject*, Py_ssize_t> references;

 private:
  void follow_pending() {
    while (!pending_.empty() && !out_of_memory_) {
      PyObject* object = pending_.back();
      pending_.pop_back();
      if (traverseproc traverse = Py_TYPE(object)->tp_traverse) traverse(object, visit, this);
    }
    if (out_of_memory_) throw std::bad_alloc();
  }

  static int visit(PyObject* object, void* search) noexcept {
    Search& self = *static_cast<Search*>(search);
    try {
      // The collector tracks neither arrays, nor tuples and dicts that hold only arrays.
      if (PyTuple_CheckExact(object) || PyDict_CheckExact(object)) {
        if (!PyObject_GC_IsTracked(object) && self.untracked_.insert(object).second) {
          self.pending_.push_back(object);
        }
      } else if (self.is_wanted(Py_TYPE(object))) {
        ++self.references[object];
      }
    } catch (...) {
      self.out_of_memory_ = true;
    }
    return self.out_of_memory_;
  }

  bool is_wanted(PyTypeObject* type) {
    const auto [entry, is_new] = wanted_.try_emplace(type, false);
    for (size_t i = 0; is_new && i < types_.size(); ++i) {
      entry->second |=
          PyType_IsSubtype(type, reinterpret_cast<PyTypeObject*>(types_[i].ptr())) != 0;
    }
    return entry->second;
  }

  nb::tuple types_;
  std::unordered_map<PyTypeObject*, bool> wanted_;
  std::unordered_set<PyObject*> untracked_;
  std::vector<PyObject*> pending_;
  bool out_of_memory_ = false;
};

// Borrowed. Before Python 3.13, reading `f_locals` would make the frame keep a copy of each.
std::vector<PyObject*> variables_of(nb::handle object) {
  auto* frame = reinterpret_cast<PyFrameObject*>(object.ptr());
  std::vector<PyObject*> values;
#if PY_VERSION_HEX < 0x030C0000
  for (int i = 0; i < frame->f_frame->f_code->co_nlocalsplus; ++i) {
    if (PyObject* value = frame->f_frame->localsplus[i]) values.push_back(value);
  }
#else
  const nb::object code = object.attr("f_code"), cells = code.attr("co_cellvars");
  for (nb::handle name : code.attr("co_varnames")) {
    if (PySequence_Contains(cells.ptr(), name.ptr())) continue;  // The collector sees a cell.
    const nb::object value = nb::steal(PyFrame_GetVar(frame, name.ptr()));
    value ? values.push_back(value.ptr()) : PyErr_Clear();  // It may be unbound.
  }
#endif
  return values;
}

bool runs_jax(nb::handle frame) {
  const nb::str module(frame.attr("f_globals").attr("get")("__name__"));
  return std::string_view(module.c_str()).substr(0, 3) == "jax";
}

// A collection would run finalizers, and so let other threads change what has been seen.
class NoCollection {
 public:
  ~NoCollection() {
    if (was_enabled_) PyGC_Enable();
  }

 private:
  const bool was_enabled_ = PyGC_Disable() != 0;
};

}  // namespace

std::vector<std::pair<nb::object, bool>> find_instances(nb::tuple types) {
  Search search(std::move(types));
  const nb::object sys = nb::module_::import_("sys"), gc = nb::module_::import_("gc");
  const NoCollection no_collection;
  const auto threads = nb::cast<nb::dict>(sys.attr("_current_frames")());
  for (const auto [thread, innermost] : threads) {
    const bool is_other = nb::cast<unsigned long>(thread) != PyThread_get_thread_ident();
    for (auto frame = nb::borrow(innermost); !frame.is_none(); frame = frame.attr("f_back")) {
      const bool uses = is_other && runs_jax(frame);
      for (PyObject* value : variables_of(frame)) {
        search.start_at_variable(value);
        if (uses) search.mark_in_use(value);
      }
    }
  }
  const auto tracked = nb::cast<nb::list>(gc.attr("get_objects")());
  for (nb::handle object : tracked) search.start_at(object.ptr());
  std::vector<std::pair<nb::object, bool>> found;
  for (const auto& [object, seen] : search.references) {
    const bool in_use = Py_REFCNT(object) > seen;
    found.emplace_back(nb::borrow(object), in_use);
  }
  return found;
}

}  // namespace jaxsplice
