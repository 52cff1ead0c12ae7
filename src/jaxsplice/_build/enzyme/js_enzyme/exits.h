// Renames `exit`, `abort` and the call of a failed `assert`, and leaves a mark if one is used.
// exits.py says why. It is read first in every C and C++ file that Enzyme sees, and ir.py gives
// back the C library's names.
#pragma redefine_extname exit js_kept_exit
#pragma redefine_extname abort js_kept_abort
#pragma redefine_extname __assert_fail js_kept___assert_fail

#ifdef __cplusplus
extern "C" {
#endif

void js_libc_exit(int);
void js_libc_abort(void);
void js_libc___assert_fail(const char*, const char*, unsigned, const char*);

#define JS_STAND_IN(name, parameters, ...)                                                      \
  extern __inline__ __attribute__((gnu_inline, always_inline)) void js_kept_##name parameters { \
    static const char js_enzyme_has_exit __attribute__((used)) = 0;                             \
    js_libc_##name(__VA_ARGS__);                                                                \
  }

JS_STAND_IN(exit, (int js_status), js_status)
JS_STAND_IN(abort, (void))
JS_STAND_IN(__assert_fail, (const char* js_a, const char* js_b, unsigned js_c, const char* js_d),
            js_a, js_b, js_c, js_d)
#undef JS_STAND_IN

#ifdef __cplusplus
}
#endif
