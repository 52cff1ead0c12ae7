"""The host function that runs a program on XLA's buffers."""

import gc
import traceback
import weakref
from collections.abc import Sequence

import numpy as np
import torch

from jaxsplice._errors import Error
from jaxsplice._kernels.views import convert
from jaxsplice.torch._autograd import was_written
from jaxsplice.torch._modes import Around
from jaxsplice.torch._programs import Program
from jaxsplice.torch._rehearsal import check_repeats
from jaxsplice.torch._tensors import TORCH_TYPES, as_array, as_tensor, turn

_Shared = list[weakref.ref[torch.UntypedStorage]]
_NOTHING = Around()


class Runner:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._keeps = False  # Whether the function has been seen to keep an argument.
        self._repeats = program.habits.rehearsed  # Whether it has been seen to do the same twice.

    def __call__(self, *views: np.ndarray, out: Sequence[np.ndarray]) -> None:
        # A small program runs on its caller's thread, whose modes must make no difference.
        if torch.is_autocast_enabled("cpu"):
            with torch.autocast("cpu", enabled=False):
                return self(*views, out=out)
        if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
            with torch.inference_mode(False), torch.enable_grad():
                return self(*views, out=out)
        shared: _Shared = []
        try:
            with turn:
                self._run(views, out, shared)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)
            raise
        finally:
            for each in shared:
                if each() is not None:
                    self._move_kept(shared)
                    break

    def _run(self, views: Sequence[np.ndarray], out: Sequence[np.ndarray], shared: _Shared) -> None:
        tensors = []
        for view in views:
            if self._keeps or not view.size:
                tensor = as_tensor(view.copy())
            else:
                tensor = as_tensor(view)
                shared.append(weakref.ref(tensor.untyped_storage()))
            tensors.append(tensor)
        found = self.program.run(tensors, _NOTHING)
        if not self._repeats:
            check_repeats(self.program.title, found, self.program.run(tensors, _NOTHING))
            self._repeats = True
        for tensor in tensors:
            if was_written(tensor):
                raise Error(
                    "the function changed an argument in place, which it did not do when it was"
                    " traced, so the caller's array may have changed. Have it clone() that argument"
                )
        for i, target in enumerate(out):  # A strict `zip` takes longer than the copy.
            result = found[i]
            if result.dtype is TORCH_TYPES[target.dtype]:
                as_tensor(target).copy_(result.detach() if result.requires_grad else result)
            else:
                target[...] = convert(as_array(result), target, "a result")

    def _move_kept(self, shared: _Shared) -> None:
        """Gives memory of their own to arguments that are still in use, as by a module's hook."""
        gc.collect(1)
        for each in shared:
            if (storage := each()) is not None:
                self._keeps = True
                storage.share_memory_()  # The one public way to move a storage under its tensors.
