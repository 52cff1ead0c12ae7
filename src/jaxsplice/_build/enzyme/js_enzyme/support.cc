// What surrounds a derivative as it runs: its memory, and the handler of its exceptions. Enzyme
// takes its own code to throw nothing, and would remove a handler that it could see.
#include "support.h"

#include <jaxsplice/failure.h>
#include <stdlib.h>

#include <new>
#include <unordered_map>

#include "arena.h"

namespace {

using Release = void (*)(void*);

struct Run {
  JsContext* context;
  js::enzyme::Arena arena;
  JsEnzymeProgress progress;
  // What the item holds of the heap. Enzyme's code runs no destructors as an exception passes.
  std::unordered_map<void*, Release> held;
  // What it has released under release_late.h, and the reverse pass may yet read.
  std::unordered_map<void*, Release> released;
};

thread_local Run* current = nullptr;  // Null while globals are constructed or destroyed.

constexpr size_t kAsMalloc = 16, kAsScratch = 64;

void* from_arena(size_t bytes, size_t alignment) {
  current->progress.took_memory = true;
  return current->arena.take(bytes, alignment);
}

void* hold(void* memory, Release release) {
  if (current && memory) {
    current->progress.took_memory = true;
    current->held[memory] = release;
  }
  return memory;
}

void* let_go(void* memory) {
  if (current) {
    current->held.erase(memory);
    if (!current->released.empty()) current->released.erase(memory);
  }
  return memory;
}

void release_late(void* memory, Release release) {
  if (!current || !memory) return release(memory);
  current->progress.took_memory = true;
  current->released[let_go(memory)] = release;
}

void release_all(std::unordered_map<void*, Release>& blocks) {
  for (const auto& [memory, release] : blocks) release(memory);
  if (!blocks.empty()) blocks.clear();
}

}  // namespace

extern "C" {

int js_enzyme_run(JsCall* call, const char* title, JsEnzymeLoop loop) noexcept {
  Run run{call->context, js::enzyme::Arena(call->context), {0, false}, {}, {}};
  Run* const outer = current;
  current = &run;
  const int status =
      js::detail::guarded(call->context, title, [&] { return loop(*call, run.progress), 0; });
  current = outer;
  if (status == 0) return 0;
  release_all(run.held);
  release_all(run.released);
  return js::detail::failure_at(static_cast<js::detail::Item>(run.progress.item));
}

void js_enzyme_end_item() noexcept {
  release_all(current->released);
  current->arena.clear();
  if (!current->held.empty()) current->held.clear();
  current->progress.took_memory = false;
}

void* js_enzyme_scratch(size_t bytes) { return from_arena(bytes, kAsScratch); }
void js_enzyme_unscratch(void* memory) noexcept { current->arena.give_back(memory); }
int js_enzyme_device() noexcept { return current->context->device(current->context); }
void* js_enzyme_memmove(void* to, const void* from, size_t bytes) {
  return __builtin_memmove(to, from, bytes);
}
void js_enzyme_free_late(void* memory) noexcept {
  if (!(current && current->arena.owns(memory))) release_late(memory, free);
}
void js_enzyme_delete_late(void* memory, bool is_array) noexcept {
  release_late(memory, is_array ? Release(operator delete[]) : Release(operator delete));
}

// ir.py sends calls to the rest.

// Enzyme's own checks would print their message and end the process.
int js_enzyme_refuse(const char* message) { throw js::Error("Enzyme: %.200s", message); }

// Any `free` or `realloc` may be of Enzyme's cache or of the user's memory.
void js_enzyme_free(void* memory) {
  if (current && current->arena.owns(memory)) return current->arena.give_back(memory);
  free(let_go(memory));
}

void* js_enzyme_realloc(void* memory, size_t bytes) {
  if (current && current->arena.owns(memory)) {
    return current->arena.resize(memory, bytes, kAsMalloc);
  }
  return realloc(let_go(memory), bytes);
}

// The cache of an inner loop is taken even if that loop never runs, and its size may be negative.
void* js_enzyme_cache(size_t bytes) {
  return from_arena(bytes > PTRDIFF_MAX ? 0 : bytes, kAsMalloc);
}

void* js_enzyme_grow_cache(void* memory, size_t bytes) {
  void* grown = memory ? js_enzyme_realloc(memory, bytes) : js_enzyme_cache(bytes);
  if (!grown && bytes) throw std::bad_alloc();
  return grown;
}

void* js_enzyme_malloc(size_t bytes) { return hold(malloc(bytes), free); }
void* js_enzyme_calloc(size_t count, size_t bytes) { return hold(calloc(count, bytes), free); }
void* js_enzyme_new(size_t bytes) { return hold(operator new(bytes), operator delete); }
void* js_enzyme_new_array(size_t bytes) { return hold(operator new[](bytes), operator delete[]); }
void js_enzyme_delete(void* memory) { operator delete(let_go(memory)); }
void js_enzyme_delete_array(void* memory) { operator delete[](let_go(memory)); }
void js_enzyme_delete_sized(void* memory, size_t) { js_enzyme_delete(memory); }
void js_enzyme_delete_sized_array(void* memory, size_t) { js_enzyme_delete_array(memory); }
}
