"""A plugin whose overflow flag is the CPU's own floating-point status, as an NPU's would be."""

import ctypes
import ctypes.util
import platform

import nanguard

_LIBM = ctypes.CDLL(ctypes.util.find_library("m"))
# FE_INVALID, FE_DIVBYZERO and FE_OVERFLOW, from fenv.h.
_NON_FINITE = 0x01 | 0x04 | 0x08 if platform.machine() == "x86_64" else 0x07


class FlagBackend(nanguard.Backend):
    protocol = 1
    name, device = "flags", "cpu"

    def clear_overflow(self):
        _LIBM.feclearexcept(_NON_FINITE)

    def read_overflow(self):
        return bool(_LIBM.fetestexcept(_NON_FINITE))
