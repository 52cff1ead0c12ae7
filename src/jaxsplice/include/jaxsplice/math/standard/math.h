// The system's <math.h>, with functions that vectorise. math="strict" leaves this folder out.
// clang-format off
#include "../before.h"
#include_next <math.h>
#include "../after.h"
