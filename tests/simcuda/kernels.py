"""Each CUDA kernel is the CPU's, after a check that devices are not mixed."""

import subprocess
import tempfile
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from . import cuda_only
from .card import launch, sync

VIEWS = {"as_strided", "view", "_reshape_alias", "unfold"}  # device.cpp has them
WAIT = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "repeat_interleave"}
INDEXING = {"index", "_index_put_impl_"}  # Their indices may be on the CPU, at the cost of a sync.
COMPOSITE = {"copy_", "convolution", "convolution_backward"}  # They would look for CUDA's own code.
LIBRARY = torch.library.Library("aten", "IMPL")


def relabel(x):
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.ops.simcuda.relabel.default(x)


def on_host(x):
    if isinstance(x, torch.Tensor):
        return relabel(x) if x.is_cuda else x
    if isinstance(x, list | tuple):
        return type(x)(map(on_host, x))
    return torch.device("cpu") if isinstance(x, torch.device) else x


def check_devices(name, args, kwargs):
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if name == "copy_":
        if args[0].device != args[1].device and not any(args[2:]):  # which is `non_blocking`
            sync("a copy between devices")
    elif name in INDEXING and args[0].is_cuda:
        if any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in args[1]):
            sync("an index that is a mask, or on the host")
    elif any(x.dim() and not x.is_cuda for x in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    if name in WAIT:
        sync(name)


def kernel(op, compute):
    name, schema = op._opname, op._schema
    names = [argument.name for argument in schema.arguments]
    written = [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write]

    def run(*args, **kwargs):
        check_devices(name, args, kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        host = {key: on_host(value) for key, value in given.items()}

        def call():
            with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
                return compute(*[*host.values()][: len(args)], **{k: host[k] for k in kwargs})

        result = call() if name.startswith(("empty", "resize")) else launch(call, written)
        if not written:
            return tree_map_only(torch.Tensor, relabel, result)
        outputs = [given[key] for key in written]
        for key, x in zip(written, outputs, strict=True):
            if isinstance(x, torch.Tensor) and x.is_cuda and x.shape != host[key].shape:
                torch.ops.simcuda.adopt(x, relabel(host[key]))
        return (
            outputs[0]
            if len(schema.returns) == 1
            else tuple(outputs[: len(schema.returns)]) or None
        )

    return run


def install():
    root, source = Path(torch.__file__).parent, Path(__file__).with_name("device.cpp")
    with tempfile.TemporaryDirectory() as folder:
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib"]
        built = f"{folder}/device.so"
        subprocess.run(["g++", source, "-o", built, *flags, "-lc10", "-ltorch_cpu"], check=True)
        torch.ops.load_library(built)
    for full in torch._C._dispatch_get_all_op_names():
        space, _, own = full.partition("::")
        name, _, overload = own.partition(".")
        exists = torch._C._dispatch_has_kernel_for_dispatch_key(full, "CPU")
        if (
            space == "aten"
            and name not in VIEWS
            and (exists or own in {*cuda_only.KERNELS, *COMPOSITE})
        ):
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            LIBRARY.impl(op, kernel(op, cuda_only.KERNELS.get(own, op)), "CUDA")
    deepcopy = torch.Tensor.__deepcopy__  # It would allocate a bare CUDA storage.
    torch.Tensor.__deepcopy__ = lambda x, memo: (
        x.detach().clone() if x.is_cuda else deepcopy(x, memo)
    )
    torch.autograd.set_multithreading_enabled(False)
