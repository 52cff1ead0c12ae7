// One item of a derivative: the function that Enzyme differentiates, and the memory around it.
//
// Enzyme wants a pointer for each array, and beside each that moves a second for its derivative. It
// overwrites a cotangent, and adds to a gradient. The glue lists a Buffer for each such pointer.
#ifndef JAXSPLICE_ENZYME_ITEM_H_
#define JAXSPLICE_ENZYME_ITEM_H_

#include "prelude.h"
// The prelude comes first.
#include <jaxsplice/loop.h>

extern "C" {
extern int enzyme_const, enzyme_dup, enzyme_runtime_activity, enzyme_strong_zero;
void __enzyme_fwddiff(...);
void __enzyme_autodiff(...);

// Enzyme reads what it is told from variables with these names.
void* __enzyme_inactivefn_double = reinterpret_cast<void*>(js_enzyme_stop_double);
void* __enzyme_inactivefn_float = reinterpret_cast<void*>(js_enzyme_stop_float);
void* __enzyme_inactivefn_device = reinterpret_cast<void*>(js_enzyme_device);
// An allocator, which of its arguments is the size, what to pass to its opposite, and that.
void* __enzyme_allocation_like_scratch[4] = {reinterpret_cast<void*>(js_enzyme_scratch), nullptr,
                                             const_cast<char*>("-1"),
                                             reinterpret_cast<void*>(js_enzyme_unscratch)};
// That is no use to the optimiser, which would drop the opposite before Enzyme has called it.
void* js_enzyme_kept = reinterpret_cast<void*>(js_enzyme_unscratch);

#ifdef JS_ENZYME_RELEASE_LATE
void js_enzyme_free_late(void*) noexcept;
void* __enzyme_inactivefn_free = reinterpret_cast<void*>(js_enzyme_free_late);
void* __enzyme_nofree_free = reinterpret_cast<void*>(js_enzyme_free_late);
void* __enzyme_inactivefn_delete = reinterpret_cast<void*>(js_enzyme_delete_late);
void* __enzyme_nofree_delete = reinterpret_cast<void*>(js_enzyme_delete_late);
#endif
}

namespace js::enzyme {

// Where the shape of one of the function's arrays is found, among the derivative's arrays.
template <int Index, class Type, bool TakesBatch, int64_t... Sizes>
struct Like {
  using Element = Type;
  static constexpr int kRank = sizeof...(Sizes);
  static constexpr int64_t kFixedSize = ((Sizes >= 0) && ...) ? (Sizes * ... * 1) : -1;

  // As the function sees it: with `...`, there is first a batch axis of one item.
  static void read_shape(const JsCall& call, int64_t* shape) {
    if (TakesBatch) *shape++ = 1;
    for (int axis = 0; axis < kRank; ++axis) shape[axis] = call.arrays[Index].shape[axis];
  }
  static int64_t size(const JsCall& call) {
    int64_t size = 1;
    for (int axis = 0; axis < kRank; ++axis) size *= call.arrays[Index].shape[axis];
    return kFixedSize >= 0 ? kFixedSize : size;
  }
};

enum Use {
  kArgument,  // Read where it is.
  kTangent,   // Likewise, unless it is also the argument, which would tell Enzyme it is constant.
  kSeed,      // A copy of a cotangent.
  kWork,      // A result or a derivative that nobody asked for.
  kResult,    // One that was asked for.
  kGradient,
};

// `Index` is its place among the derivative's arrays, and `Of` that of a tangent's argument.
template <Use use, class Shape, int Index = -1, int Of = -1>
class Buffer {
  using Element = typename Shape::Element;
  // These are kept in locals, which become registers.
  static constexpr bool kIsSmall = Shape::kFixedSize > 0 && Shape::kFixedSize <= 32;
  static constexpr bool kIsGiven = use == kResult || use == kGradient;

 public:
  __attribute__((always_inline)) Buffer(const JsCall& call, int64_t item)
      : size_(Shape::size(call)) {
    if constexpr (use != kWork) data_ = outside_ = at(call.arrays[Index], item);
    if constexpr (use == kTangent && !kIsSmall) {
      if (outside_ != at(call.arrays[Of], item)) return;
    }
    if constexpr (use != kArgument) {
      if constexpr (!kIsSmall && !kIsGiven) {
        data_ = static_cast<Element*>(js_enzyme_scratch(size_ * sizeof(Element)));
      }
      for (int64_t i = 0; i < size(); ++i) {
        data()[i] = use == kTangent ? outside_[i] : use == kSeed ? paired(outside_[i]) : Element();
      }
    }
  }
  Buffer(const Buffer&) = delete;

  Element* data() { return kIsSmall && use != kArgument ? local_ : data_; }

  __attribute__((always_inline)) void finish() {
    if constexpr (kIsGiven && (kIsSmall || (use == kGradient && kIsComplex<Element>))) {
      for (int64_t i = 0; i < size(); ++i) {
        outside_[i] = use == kGradient ? paired(data()[i]) : data()[i];
      }
    }
  }

 private:
  int64_t size() const { return kIsSmall ? Shape::kFixedSize : size_; }

  static Element* at(const JsArray& array, int64_t item) {
    return static_cast<Element*>(array.data) + item * array.step;
  }

  // Enzyme sees a complex number as two reals. JAX pairs it with the conjugate of those.
  static Element paired(const Element& value) {
    if constexpr (kIsComplex<Element>) return {value.real(), -value.imag()};
    return value;
  }

  int64_t size_;
  Element *data_, *outside_;
  Element local_[kIsSmall && use != kArgument ? Shape::kFixedSize : 1];
};

// All that the function needs besides its arrays' elements. Enzyme takes it to be constant.
template <class... Shapes>
struct Frame {
  explicit Frame(const JsCall& call)
      : context(call.context), statics(call.statics), sizes{Shapes::size(call)...} {
    int index = 0;
    (Shapes::read_shape(call, shapes[index++]), ...);
  }

  static constexpr int kMostAxes = (Shapes::kRank | ...) + 1;  // Or a few more.
  JsContext* context;
  const JsStatic* statics;
  int64_t sizes[sizeof...(Shapes)];
  int64_t shapes[sizeof...(Shapes)][kMostAxes];
};

// An argument that the function updates. Its result starts as a copy, which is differentiated too.
template <class Shape>
void copy(int64_t size, const void* argument, void* result) {
  using Element = typename Shape::Element;
  for (int64_t i = 0; i < (Shape::kFixedSize >= 0 ? Shape::kFixedSize : size); ++i) {
    static_cast<Element*>(result)[i] = static_cast<const Element*>(argument)[i];
  }
}

// The user's function, with the parameters of parameters.h.
template <class Callee, class... Params>
struct Function : detail::Function<Callee, Params...> {
  template <class Frame, class... Pointers>
  __attribute__((always_inline)) static void invoke(const Frame& frame, Pointers... pointers) {
    void* const data[] = {pointers...};
    if constexpr (Function::kPlain) {
      Callee::js_invoke(Params::at(open<Params>(frame, data), 0).get()...);
    } else if constexpr (Function::matches) {
      Context context(frame.context);
      Callee::js_invoke(context, Params::at(open<Params>(frame, data), 0).get()...);
    }
  }

 private:
  template <class Param, class Frame>
  __attribute__((always_inline)) static auto open(const Frame& frame, void* const* data) {
    if constexpr (std::is_same_v<typename detail::Start<Param>::Pointer, std::nullptr_t>) {
      return Param::open(JsCall{nullptr, nullptr, frame.statics, 1, nullptr, nullptr});
    } else {
      return Param::open(JsArray{data[Param::kIndex], frame.shapes[Param::kIndex], 0});
    }
  }
};

template <class Frame, auto derivative, class... Buffers>
struct Items {
  static void js_loop(const JsCall& call, JsEnzymeProgress& progress) {
    const Frame frame(call);
    for (int64_t item = 0; item < call.count; ++item) {
      progress.item = item;
      visit(frame, Buffers{call, item}...);
      if (progress.took_memory) js_enzyme_end_item();
    }
  }

 private:
  __attribute__((always_inline)) static void visit(const Frame& frame, Buffers&&... buffers) {
    derivative(&frame, buffers.data()...);
    (buffers.finish(), ...);
  }
};

}  // namespace js::enzyme

// Within one function, Enzyme sees best which arrays are distinct and what need not be saved.
#define JS_ENZYME_LEVEL static __attribute__((__flatten__)) void

#define JS_ENZYME_ENTRY(symbol, Kernel, Items, title)                  \
  extern "C" __attribute__((__used__)) int symbol(::JsCall* js_call) { \
    if (::js::detail::refuses(*js_call)) return 1;                     \
    return ::js_enzyme_run(js_call, title, Items::js_loop);            \
  }                                                                    \
  static_assert(Kernel::matches, "the function does not match its signature")

#endif  // JAXSPLICE_ENZYME_ITEM_H_
