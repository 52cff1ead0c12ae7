// The kernels of a value: a class that is constructed from arrays, and whose methods are const.
#ifndef JAXSPLICE_VALUE_H_
#define JAXSPLICE_VALUE_H_

#include "method.h"

namespace js::detail {

// As Method, but of only those that leave the object as it is.
template <class How, class Free, class Member, class Class, class... Params>
using ValueMethod = decltype(MethodChoice<How, Free, Member, Class, Params...>::only_const());

// A parameter as an argument that converts to no other type, and so can lose no bits.
template <class Param>
struct Exactly {
  using Passed = typename Param::Passed;
};
template <int Index, class Type>
struct Exactly<Value<Index, Type>> {
  using Passed = StandIn<Type, true>;
};
template <int Index, class Type>
struct Exactly<Static<Index, Type>> {
  using Passed = StandIn<Type, true>;
};

// The same parameter, except that a static value may convert within its kind, as for a resource.
template <class Param>
struct Loosely {
  using Reader = Param;
};
template <int Index, class Type>
struct Loosely<Static<Index, Type>> {
  struct Reader : Constant<Converting<Type>> {
    static Converting<Type> open(const JsCall& call) { return {Static<Index, Type>::open(call)}; }
  };
};

// One way to call a constructor.
template <class How, class Class, class... Params>
struct Construction {
  using Make = typename How::template Filling<
      std::conditional_t<std::is_aggregate_v<Class>, NewAggregate<Class>, New<Class>>>;
  static constexpr bool kRegroups = std::is_base_of_v<Adapter, Make>;

  static constexpr bool is_exact() {
    if constexpr (kRegroups) {
      return fits<Make, typename Params::Passed...>();
    } else {
      return kCallable<Make, typename Params::Passed...> &&
             kCallable<Make, typename Exactly<Params>::Passed...>;
    }
  }
  static constexpr bool matches = is_exact();

  static int call(JsCall& call, const char* title) noexcept {
    const ScratchScope scope(call.context);
    return detail::guarded(call.context, title, [&] {
      if constexpr (matches)
        call.self = Make::js_invoke(Params::at(Params::open(call), 0).get()...);
      return !matches;
    });
  }
};

// A constructor with the parameters Params, after an optional js::Context&.
template <class How, class Class, class... Params>
struct ValueLifetime {
  using Chosen =
      decltype(first_match<
               Construction<How, Class, Params...>,
               Construction<How, Class, UsesContext, Params...>,
               Construction<How, Class, typename Loosely<Params>::Reader...>,
               Construction<How, Class, UsesContext, typename Loosely<Params>::Reader...>>());
  static constexpr bool exists = Chosen::matches;

  static int construct(JsCall& call, const char* title) noexcept {
    return Chosen::call(call, title);
  }

  static int destroy(const JsCall& call, const char* title) noexcept {
    return detail::destroy<Class>(call, title);
  }
};

}  // namespace js::detail

#endif  // JAXSPLICE_VALUE_H_
