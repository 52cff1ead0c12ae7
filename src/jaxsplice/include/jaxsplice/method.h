// The kernels of a class: its methods, its constructor and its destructor.
#ifndef JAXSPLICE_METHOD_H_
#define JAXSPLICE_METHOD_H_

#include "loop.h"

namespace js::detail {

template <class Callee, class Class, class... Params>
struct MethodOf {
  static constexpr bool kPlain = fits_on<Callee, Class, typename Params::Passed...>();
  static constexpr bool matches =
      kPlain || fits_on<Callee, Class, Context&, typename Params::Passed...>();
  static constexpr bool kNoexcept = false;  // Any call fails once the object is closed.
  static constexpr bool is_const = std::is_const_v<Class>;

  static int call(const JsCall& call) {
    if constexpr (kPlain) return detail::run<Callee, Self<Class>, Params...>(call);
    if constexpr (!kPlain && matches)
      return detail::run<Callee, Self<Class>, UsesContext, Params...>(call);
    return 1;
  }
};

// The later ones are not tried, since trying a stranger's template may be an error.
template <class First, class... Rest>
auto first_match() {
  if constexpr (First::matches || sizeof...(Rest) == 0) {
    return First();
  } else {
    return first_match<Rest...>();
  }
}

// A function written for the class comes first, so that it can adapt a member of the same name. One
// that takes any type comes last: it may be std::advance, after a `using namespace std`.
// One that returns its result comes after all that fill it. `How` is a Way.
template <class How, class Free, class Member, class Class, class... Params>
struct MethodChoice {
  template <class Callee, class Object>
  using Fills = MethodOf<typename How::template Filling<Callee>, Object, Params...>;
  template <class Callee, class Object>
  using Gives = MethodOf<typename How::template Returning<Callee>, Object, Params...>;
  using Own = typename Member::JsAdapter;

  static auto any() {
    return first_match<Fills<Own, const Class>, Fills<Own, Class>, Fills<Member, const Class>,
                       Fills<Member, Class>, Fills<Free, const Class>, Fills<Free, Class>,
                       Gives<Own, const Class>, Gives<Own, Class>, Gives<Member, const Class>,
                       Gives<Member, Class>, Gives<Free, const Class>, Gives<Free, Class>>();
  }
  static auto only_const() {
    return first_match<Fills<Own, const Class>, Fills<Member, const Class>,
                       Fills<Free, const Class>, Gives<Own, const Class>,
                       Gives<Member, const Class>, Gives<Free, const Class>>();
  }
};

// One item of a call, for a free function that takes `(Class&, Context&, Untyped)`. With hundreds
// of arrays, a parameter for each takes long to compile. Nothing checks the types that it asks for.
struct Untyped {
  // The array at an index of JsCall::arrays, as a row-major In or Out.
  template <class View>
  View array(int index) const {
    const JsArray& array = call.arrays[index];
    View view{};
    view.data_ = static_cast<decltype(view.data_)>(array.data) + item * array.step;
    for (int64_t axis = View::rank, stride = 1; axis--; stride *= array.shape[axis]) {
      view.shape_[axis] = array.shape[axis], view.stride_[axis] = stride;
    }
    return view;
  }

  In<int64_t, 1> tuple(int index) const {
    const JsStatic& value = call.statics[index];
    return {{reinterpret_cast<const int64_t*>(value.text), {value.integer}, {1}}};
  }

  const JsCall& call;
  int64_t item;
};

// A class opts in, since trying a stranger's template may be an error.
template <class Class>
inline constexpr bool kHasUntypedMethods = false;

template <class Callee, class Class>
struct UntypedMethod {
  static constexpr bool kPlain = false;
  static constexpr bool matches = kCallable<Callee, Class&, Context&, Untyped>;
  static constexpr bool kNoexcept = false;
  static constexpr bool is_const = kCallable<Callee, const Class&, Context&, Untyped>;

  static int call(const JsCall& call) noexcept {
    try {
      Context context(call.context);
      const ScratchScope scope(call.context);
      for (int64_t item = 0; item < call.count; ++item, scope.release()) {
        Callee::js_invoke(*static_cast<Class*>(call.self), context, Untyped{call, item});
      }
      return 0;
    } catch (...) {
      return report(call.context);
    }
  }
};

template <class How, class Free, class Member, class Class, class... Params>
auto choose_method() {
  using Candidate = std::conditional_t<kHasUntypedMethods<Class>, Free, void>;
  if constexpr (kCallable<Candidate, Class&, Context&, Untyped>) {
    return UntypedMethod<Free, Class>();
  } else {
    return MethodChoice<How, Free, Member, Class, Params...>::any();
  }
}

template <class How, class Free, class Member, class Class, class... Params>
using Method = decltype(choose_method<How, Free, Member, Class, Params...>());

// A constructor is often one that the user cannot edit, so its statics may convert within their
// kind: an integer to a narrower one that holds it, a double to a float, and text to a std::string.
template <class Type>
struct Converting {
  template <class Other>
  static constexpr bool kAllowed =
      std::is_same_v<Type, int64_t> ? std::is_integral_v<Other> && !std::is_same_v<Other, bool>
      : std::is_class_v<Type>
          ? std::is_constructible_v<Other, Type> && std::is_convertible_v<Other, Type>
      : std::is_same_v<Type, double> ? std::is_floating_point_v<Other>
                                     : std::is_same_v<Other, Type>;

  template <class Other, std::enable_if_t<kAllowed<Other>, int> = 0>
  operator Other() const {
    if constexpr (std::is_same_v<Type, int64_t>) {
      if (static_cast<Type>(static_cast<Other>(value)) != value ||
          (value < 0 && std::is_unsigned_v<Other>)) {
        throw Error("%lld does not fit the constructor's parameter", static_cast<long long>(value));
      }
    }
    return Other(value);
  }

  Type value;
};

template <class Type>
inline constexpr bool kNeedsNoProbe<Converting<Type>> = true;

template <class Class>
struct New {
  template <class... Args>
  static auto js_invoke(Args&&... a) -> decltype(new Class(static_cast<Args&&>(a)...)) {
    return new Class(static_cast<Args&&>(a)...);
  }
};

template <class Class>
struct NewAggregate {
  template <class... Args>
  static auto js_invoke(Args&&... a) -> decltype(new Class{static_cast<Args&&>(a)...}) {
    return new Class{static_cast<Args&&>(a)...};
  }
};

template <class Class>
int destroy(const JsCall& call, const char* title) noexcept {
  return detail::guarded(call.context, title,
                         [&] { return delete static_cast<Class*>(call.self), 0; });
}

template <class Class, class... Params>
struct Lifetime {
  using Make = std::conditional_t<
      std::is_abstract_v<Class> || !std::is_destructible_v<Class>, void,
      std::conditional_t<std::is_aggregate_v<Class>, NewAggregate<Class>, New<Class>>>;
  static constexpr bool kExact = kCallable<Make, typename Params::Passed...> &&
                                 kCallable<Make, StandIn<typename Params::Cursor, true>...>;
  static constexpr bool exists = kExact || kCallable<Make, Converting<typename Params::Cursor>...>;

  // Lets pybind11 check that an adopted object is of this class.
  static const void* type() noexcept {
#ifdef __cpp_rtti
    return &typeid(Class);
#else
    return nullptr;
#endif
  }

  static int construct(JsCall& call, const char* title) noexcept {
    return detail::guarded(call.context, title, [&] {
      if constexpr (kExact) {
        call.self = Make::js_invoke(Params::open(call)...);
      } else if constexpr (exists) {
        call.self = Make::js_invoke(Converting<typename Params::Cursor>{Params::open(call)}...);
      }
      return !exists;
    });
  }

  // Only what the constructor made is destroyed, so a class that is only adopted needs no
  // destructor.
  static int destroy(const JsCall& call, const char* title) noexcept {
    if constexpr (exists) return detail::destroy<Class>(call, title);
    return 0;
  }
};

}  // namespace js::detail

#endif  // JAXSPLICE_METHOD_H_
