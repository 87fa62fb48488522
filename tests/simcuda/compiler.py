"""Inductor writes its real kernels, ptxas builds them, and Triton's interpreter runs them."""

import math
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from .card import card, counts, launch
from .kernels import on_host


def install(patch):
    triton = pytest.importorskip("triton", reason="needs triton==3.7.1")
    from torch._inductor import config
    from torch._inductor.runtime import hints, triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.backends.compiler import GPUTarget
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    def build(self, *_, **__):
        kernel = self._precompile_config(self.configs[0]).kernel
        assert kernel.asm["cubin"] and kernel.metadata.target == target
        counts["built"] += 1

    def call(self, *args, **kwargs):  # of one Triton function by another
        return interpreter.InterpretedFunction(self.fn).rewrite()(*args, **kwargs)

    def interpret(self, *args, **_):
        sizes, blocks = dict(zip(self.fn.arg_names, args, strict=False)), self.configs[0].kwargs
        blocks = blocks | {"XBLOCK": min(triton.next_power_of_2(sizes["xnumel"] or 1), 4096)}
        grid = [
            math.ceil(sizes.get(f"{axis}numel", 1) / blocks.get(f"{axis.upper()}BLOCK", 1))
            for axis in "xy"
        ]
        with pytest.MonkeyPatch.context() as running, ExitStack() as stack:
            # The interpreter patches only the modules that the kernel itself names.
            stack.callback(interpreter._patch_lang(triton.language.zeros.fn).restore)
            running.setattr(triton.JITFunction, "__call__", call)
            for name in ("exp", "log", "rsqrt", "sqrt"):  # The interpreter has no libdevice.
                running.setattr(libdevice, name, lambda x, f=name: getattr(triton.language, f)(x))
            running.setattr(triton_helpers, "max2", triton.language.max)  # far quicker here
            interpreter.InterpretedFunction(self.fn.fn)[tuple(grid)](*args, **blocks)

    def run(self, *args, **_):
        host = on_host(args)
        launch(lambda: interpret(self, *host), written=True)

    def convert(data, source, *_):  # The interpreter would truncate to bfloat16, and not round.
        x = torch.tensor(data)
        x = x.view(torch.bfloat16).float() if source.is_bf16() else x.bfloat16().view(torch.uint16)
        return x.numpy()

    def empty(size, stride, dtype):
        return torch.empty_strided(size, stride, dtype=dtype, device="cuda")

    target = GPUTarget("cuda", 10 * card.major + card.minor, card.warp_size)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
    patch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    patch.setattr(torch._C._dynamo.guards, "_empty_strided_cuda", empty)
    patch.setattr(interpreter, "_convert_float", convert)
    patch.setattr(CachingAutotuner, "precompile", build)
    patch.setattr(CachingAutotuner, "run", run)
    config.shape_padding = config.use_static_cuda_launcher = False  # They need a real card.
    config.compile_threads, config.force_disable_caches = 1, True
    hints.DeviceProperties.create.cache_clear()
    torch.compiler.reset()
