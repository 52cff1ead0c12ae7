"""From a kernel's target to the custom calls of a program, on one device or on many."""
