// The contract between the jaxsplice runtime and a kernel library: plain C, no XLA, no Python.
// Saved libraries depend on this layout. Fields may be appended to JsContext and JsCall, which the
// runtime allocates; any other change needs a new JS_ABI_VERSION and a reader for the old one.
#ifndef JAXSPLICE_ABI_H_
#define JAXSPLICE_ABI_H_

#include <stddef.h>
#include <stdint.h>

#define JS_ABI_VERSION 1

// One array argument or result, over a run of items.
typedef struct JsArray {
  void* data;            // The first item.
  const int64_t* shape;  // The core axes, after one batch axis if the signature has `...`.
  int64_t step;          // Elements from one item to the next: the item's size, or 0 if shared.
} JsArray;

// One static keyword. Only the field for its declared type is set; a bool is an integer.
// A tuple has `integer` entries, which are the aligned int64_t at `text`.
typedef struct JsStatic {
  int64_t integer;
  double real;
  const char* text;  // UTF-8, not terminated; `integer` is its length.
} JsStatic;

// Part of a parallel loop. Returns non-zero to cancel the later parts that have not begun.
typedef int (*JsRange)(void* closure, int64_t begin, int64_t end);

// The runtime's services. Any thread that works on the call may use them.
typedef struct JsContext JsContext;
struct JsContext {
  // Records why the call failed. The first report wins, and the runtime adds the op's name.
  void (*fail)(JsContext*, const char* type, const char* message);
  // Covers [0, count) with ranges of `grain` (0: the runtime chooses) and returns when all are
  // done. Returns non-zero if any range did. Loops may nest.
  int (*parallel_for)(JsContext*, int64_t count, int64_t grain, JsRange body, void* closure);
  // How many threads parallel_for may use, the caller included.
  int32_t (*threads)(JsContext*);
  // 64-byte aligned memory on the call's device, or null. On the CPU it comes from a stack owned by
  // the calling thread, and lasts until that thread's kernel call or range returns.
  void* (*scratch)(JsContext*, size_t bytes);
  // Lets a loop give scratch back after each item.
  size_t (*scratch_mark)(JsContext*);
  void (*scratch_release)(JsContext*, size_t mark);
  // The ordinal of the device that runs the call.
  int32_t (*device)(JsContext*);
  void* stream;  // The CUDA stream, or null on the CPU.
  // 64-byte aligned memory for a derivative's record of its forward pass, which may be huge. It
  // lasts until the kernel returns, and its pages are kept for later calls. Null if the machine
  // would run short. Only on the CPU, and only the thread that runs the kernel may call it.
  void* (*workspace)(JsContext*, size_t bytes);
  // Lets a method reach `count` objects of its class, which stay locked as its own is until the
  // call ends. `ids` has the four words of each handle, its own first. The method must ask before
  // it touches its object, whose lock is let go meanwhile. Returns non-zero after calling `fail`.
  int (*objects)(JsContext*, const uint32_t* ids, int64_t count, void** selves);
};

typedef struct JsCall {
  JsContext* context;
  // The array arguments in order, then the results that are not in place. An in-place argument
  // points at its result, which already holds the argument's values. For a method of a value, the
  // constructor's arrays come first, and so do its static values.
  const JsArray* arrays;
  const JsStatic* statics;  // In the signature's order.
  int64_t count;            // Items in this run; at least 1.
  void* self;               // A method's or destructor's object. A constructor sets it.
  void* data;               // Given when the kernel was registered, such as a foreign function.
} JsCall;

// For a generated CUDA launch, JsCall::data points to the axes of its items, innermost first. With
// fewer than two, each array's `step` says it all.
#define JS_BATCH_AXES 4
typedef struct JsBatch {
  int64_t rank;
  int64_t sizes[JS_BATCH_AXES];
  const int64_t* strides[JS_BATCH_AXES];  // In elements, for each of JsCall::arrays.
} JsBatch;

// Runs `count` items. Returns 0, or calls `fail` and returns non-zero. Never throws.
// JS_ITEM_FAILED + i says that item i of the run failed, and any lower value names no item.
#define JS_ITEM_FAILED 2
typedef int (*JsKernel)(JsCall*);

#ifdef __cplusplus
static_assert(sizeof(void*) == 8, "jaxsplice needs a 64-bit platform");
static_assert(sizeof(JsArray) == 24 && offsetof(JsArray, step) == 16, "frozen layout");
static_assert(sizeof(JsStatic) == 24 && offsetof(JsStatic, text) == 16, "frozen layout");
static_assert(offsetof(JsContext, scratch) == 24 && offsetof(JsContext, stream) == 56,
              "frozen layout");
static_assert(offsetof(JsContext, workspace) == 64 && offsetof(JsContext, objects) == 72,
              "frozen layout");
static_assert(offsetof(JsCall, count) == 24 && offsetof(JsCall, data) == 40, "frozen layout");
static_assert(sizeof(JsBatch) == 72 && offsetof(JsBatch, strides) == 40, "frozen layout");
#endif

#endif  // JAXSPLICE_ABI_H_
