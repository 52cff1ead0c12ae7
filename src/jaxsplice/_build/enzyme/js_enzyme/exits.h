// Keeps `exit`, `abort` and a failed `assert` in a derivative. It is read first in every C and C++
// file that Enzyme sees.
//
// Enzyme takes every call to return. One that can neither return nor throw is then dropped, with
// the test that leads to it. So each of these becomes a call that seems able to throw. The cleanup
// around that call keeps it from being marked as unable to when it is inlined. ir.py then gives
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
    __attribute__((cleanup(js_enzyme_trap))) char js_unused;                                    \
    js_libc_##name(__VA_ARGS__);                                                                \
  }

static __inline__ void js_enzyme_trap(char* js_unused) { __builtin_trap(); }
JS_STAND_IN(exit, (int js_status), js_status)
JS_STAND_IN(abort, (void))
JS_STAND_IN(__assert_fail, (const char* js_a, const char* js_b, unsigned js_c, const char* js_d),
            js_a, js_b, js_c, js_d)
#undef JS_STAND_IN

#ifdef __cplusplus
}
#endif
