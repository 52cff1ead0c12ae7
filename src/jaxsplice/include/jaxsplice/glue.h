// The macros of the generated glue. This is included after the user's source, and has no guard, so
// that it replaces any macro of theirs with one of these names.
#undef JS_EXPORT
#undef JS_FORWARDS
#undef JS_FUNCTION
#undef JS_KERNEL_ENTRY
#undef JS_DEVICE_FUNCTION
#undef JS_INVOKE_ON_SELF
#undef JS_MEMBER
#undef JS_RECORD
#undef JS_FIELD
#undef JS_CLASS_ENTRIES
#undef JS_VALUE_ENTRIES

#define JS_EXPORT extern "C" __attribute__((visibility("default")))

// Clang's `flatten` reaches only one call deep, so the one on each_lane stops short of the kernel.
#ifdef __clang__
#define JS_FORWARDS __attribute__((always_inline, flatten))
#else
#define JS_FORWARDS __attribute__((always_inline))
#endif

// Wraps a name, which may be overloaded or a template, in a type.
#define JS_FUNCTION(Wrapper, name)                                             \
  struct Wrapper {                                                             \
    template <class... JsArguments>                                            \
    JS_FORWARDS static auto js_invoke(JsArguments&&... js_arguments) noexcept( \
        noexcept(name(static_cast<JsArguments&&>(js_arguments)...)))           \
        -> decltype(name(static_cast<JsArguments&&>(js_arguments)...)) {       \
      return name(static_cast<JsArguments&&>(js_arguments)...);                \
    }                                                                          \
  }

// The notes tell whether the kernel can fail.
#define JS_KERNEL_ENTRY(symbol, Kernel, title)                                    \
  static int symbol##_run(void* js_call) {                                        \
    const int js_status = Kernel::call(*static_cast<::JsCall*>(js_call));         \
    if (!Kernel::kNoexcept && js_status != 0) JS_NOTE("fails " #symbol);          \
    return js_status;                                                             \
  }                                                                               \
  JS_EXPORT int symbol(::JsCall* js_call) {                                       \
    JS_NOTE_ENTRY(symbol);                                                        \
    if (::js::detail::refuses(*js_call)) return 1;                                \
    if (!Kernel::kPlain) JS_NOTE("context " #symbol);                             \
    if (!Kernel::kNoexcept) JS_NOTE("unmarked " #symbol);                         \
    const ::js::detail::Running js_running(title);                                \
    return ::js::detail::guarded(js_call->context, title, symbol##_run, js_call); \
  }                                                                               \
  static_assert(Kernel::matches, "the function does not match its signature")

// As JS_FUNCTION, for calls on the device.
#define JS_DEVICE_FUNCTION(Wrapper, name)                                \
  struct Wrapper {                                                       \
    template <class... JsArguments>                                      \
    JS_INLINE static auto js_invoke(JsArguments&&... js_arguments)       \
        -> decltype(name(static_cast<JsArguments&&>(js_arguments)...)) { \
      return name(static_cast<JsArguments&&>(js_arguments)...);          \
    }                                                                    \
  }

#define JS_INVOKE_ON_SELF(...)                                                    \
  template <class JsClass, class... JsArguments>                                  \
  __attribute__((always_inline)) static auto js_invoke(                           \
      JsClass& js_self, JsArguments&&... js_rest) noexcept(noexcept(__VA_ARGS__)) \
      -> decltype(__VA_ARGS__) {                                                  \
    return __VA_ARGS__;                                                           \
  }

// Wraps a member function's name in a type, as JS_FUNCTION does for a free one. JsAdapter calls
// only a free function that names the class: no type is deduced from braces.
#define JS_MEMBER(Wrapper, name)                                                 \
  struct Wrapper {                                                               \
    JS_INVOKE_ON_SELF(js_self.name(static_cast<JsArguments&&>(js_rest)...))      \
    struct JsAdapter {                                                           \
      JS_INVOKE_ON_SELF(name({js_self}, static_cast<JsArguments&&>(js_rest)...)) \
    };                                                                           \
  }

// Wrap the names of a struct and of a field, for forms.h. record_errors.py reads these messages.
#define JS_RECORD(Wrapper, name)                                                          \
  struct Wrapper {                                                                        \
    template <class... JsTypes>                                                           \
    static auto js_struct() -> decltype(::js::detail::class_named<::name, JsTypes...>()); \
    template <bool JsCanMake, bool JsHasMore>                                             \
    struct JsCheck {                                                                      \
      static_assert(JsCanMake, "js_check unmade " #name);                                 \
      static_assert(!JsHasMore, "js_check unfilled " #name);                              \
    };                                                                                    \
  }

#define JS_FIELD(Wrapper, owner, name)                                                 \
  struct Wrapper {                                                                     \
    template <class JsStruct>                                                          \
    JS_INLINE static auto js_invoke(JsStruct& js_whole) -> decltype((js_whole.name)) { \
      return js_whole.name;                                                            \
    }                                                                                  \
    template <bool JsExists, bool JsExact>                                             \
    struct JsCheck {                                                                   \
      static_assert(JsExists, "js_check missing " #owner " " #name);                   \
      static_assert(JsExact, "js_check inexact " #owner " " #name);                    \
    };                                                                                 \
  }

#define JS_CLASS_ENTRIES(symbol, Lifetime, title)                                      \
  JS_EXPORT int symbol##_construct(::JsCall* js_call) {                                \
    const ::js::detail::Running js_running(title);                                     \
    return ::js::detail::refuses(*js_call) ? 1 : Lifetime::construct(*js_call, title); \
  }                                                                                    \
  JS_EXPORT int symbol##_destroy(::JsCall* js_call) {                                  \
    return Lifetime::destroy(*js_call, "~" title);                                     \
  }                                                                                    \
  JS_EXPORT const void* symbol##_type() { return Lifetime::type(); }                   \
  JS_EXPORT const bool symbol##_constructible = Lifetime::exists

#define JS_VALUE_ENTRIES(symbol, Lifetime, title)                                      \
  JS_EXPORT int symbol##_construct(::JsCall* js_call) {                                \
    const ::js::detail::Running js_running(title);                                     \
    return ::js::detail::refuses(*js_call) ? 1 : Lifetime::construct(*js_call, title); \
  }                                                                                    \
  JS_EXPORT int symbol##_destroy(::JsCall* js_call) {                                  \
    return Lifetime::destroy(*js_call, "~" title);                                     \
  }                                                                                    \
  static_assert(Lifetime::exists, "the constructor does not match its signature")
