"""Turns a request into a library file, with the C++, C and Fortran compilers."""
