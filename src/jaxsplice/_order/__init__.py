"""Program order: each thread's queue of programs, `js.jit` and `js.tap`. It knows no Op."""
