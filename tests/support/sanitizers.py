"""Tells a sanitizer what it cannot see for itself. Outside `.ci/sanitize` there is none, and these do nothing."""

import ctypes


def _hook(name, *argument_types):
    try:
        return ctypes.CFUNCTYPE(None, *argument_types)((name, ctypes.CDLL(None)))
    except AttributeError:
        return lambda *_: None


forbid = _hook("__asan_poison_memory_region", ctypes.c_void_p, ctypes.c_size_t)
allow = _hook("__asan_unpoison_memory_region", ctypes.c_void_p, ctypes.c_size_t)
release = _hook("__tsan_release", ctypes.c_void_p)
acquire = _hook("__tsan_acquire", ctypes.c_void_p)
