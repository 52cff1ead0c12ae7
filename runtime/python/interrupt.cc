#include "python/interrupt.h"

#include <signal.h>

#include <atomic>

#include "core/failure.h"
#include "python/interpreter.h"
#include "python/watchdog.h"

namespace jaxsplice {
namespace {

constexpr int64_t kLookEvery = 20;  // Milliseconds.
// A training step that ends within this time keeps its results, so they can still be saved.
constexpr int64_t kGrace = 1000;

// The latest Ctrl-C, and the first of its burst: impatient repeats must not restart the grace.
std::atomic<int64_t> latest{-1}, first{-1};
std::atomic<void (*)(int)> python_handler{nullptr};

void note_interrupt(int number) {
  const int64_t time = os::milliseconds();
  if (first < 0 || time - first > 2 * kGrace) first = time;
  latest = time;
  python_handler.load()(number);
}

bool raises_keyboard_interrupt() {
  const nb::object module = nb::steal(PyImport_ImportModule("_signal"));
  const nb::object usual =
      nb::steal(module ? PyObject_GetAttrString(module.ptr(), "default_int_handler") : nullptr);
  const nb::object current =
      nb::steal(usual ? PyObject_CallMethod(module.ptr(), "getsignal", "i", SIGINT) : nullptr);
  if (!current) PyErr_Clear();
  return current && current.ptr() == usual.ptr();
}

// Any call of signal.signal undoes this, and a notebook makes one for each cell.
void listen() {
  struct sigaction action;
  if (sigaction(SIGINT, nullptr, &action) != 0 || action.sa_flags & SA_SIGINFO) return;
  const auto handler = action.sa_handler;
  if (handler == note_interrupt || handler == SIG_DFL || handler == SIG_IGN) return;
  // Another library's handler may pass the signal on to ours, so wrapping it could loop.
  if ((python_handler && handler != python_handler) || !raises_keyboard_interrupt()) return;
  python_handler = handler;
  action.sa_handler = note_interrupt;
  sigaction(SIGINT, &action, nullptr);
}

// XLA's own threads have no Python frame under a host call.
bool started_the_program() { return PyEval_GetFrame() != nullptr; }

Py_tracefunc displaced_trace = nullptr;

int raise_once(PyObject* displaced_argument, PyFrameObject*, int, PyObject*) {
  const nb::object argument = nb::steal(Py_XNewRef(displaced_argument));
  PyEval_SetTrace(displaced_trace, argument.ptr());
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  return -1;
}

}  // namespace

bool InterruptWatch::look(const Xla& xla) {
  const int64_t time = os::milliseconds(), run = xla.run_id();
  next_look_ = time + kLookEvery;
  if (started_ < 0 || run != run_) {
    run_ = run;
    started_ = time;
    device_ = xla.device();
    several_devices_ = false;
  }
  several_devices_ |= xla.device() != device_;
  listen();
  if (started_the_program()) return PyErr_CheckSignals() == 0;
  const int64_t pressed = first >= started_ ? first : latest;
  // A device that stopped by itself could leave the others waiting in a collective.
  if (pressed >= started_ && time - pressed >= kGrace && !several_devices_ &&
      watchdog::may_stop(pressed)) {
    throw Failure("KeyboardInterrupt: Ctrl-C stopped the program");
  }
  return true;
}

bool InterruptWatch::caught() const {
  return PyErr_ExceptionMatches(PyExc_KeyboardInterrupt) && latest >= started_ &&
         started_the_program();
}

// JAX turns the failure into an ordinary exception, which `except KeyboardInterrupt` would miss.
// A signal made pending again would come too late, and only a trace function can replace an
// exception on its way out.
void interrupt_caller() {
  const PyThreadState* thread = PyThreadState_Get();
  if (thread->c_tracefunc == raise_once) return;
  displaced_trace = thread->c_tracefunc;
  const nb::object argument = nb::steal(Py_XNewRef(thread->c_traceobj));
  PyEval_SetTrace(raise_once, argument.ptr());
}

}  // namespace jaxsplice
