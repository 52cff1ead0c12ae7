"""Builds launchers and JS_KERNEL functions for the GPU. A CPU-only library never comes here."""
