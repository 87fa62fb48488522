import torch
from torch.utils._python_dispatch import TorchDispatchMode

from common.run.warm.muon import Float32Muon


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__.endswith("mm"):
            self.dtypes.add(args[0].dtype)
        return func(*args, **kwargs or {})


def three_steps(muon):
    torch.manual_seed(0)
    weights = [torch.zeros(shape, requires_grad=True) for shape in [(16, 40), (40, 16)]]
    optimizer = muon(weights, 0.1)
    with Products() as products:
        for _ in range(3):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step()
    return torch.cat([weight.detach().flatten() for weight in weights]), products.dtypes


def test_it_takes_muons_steps_with_no_product_in_bfloat16():
    ours, our_dtypes = three_steps(Float32Muon)
    theirs, their_dtypes = three_steps(torch.optim.Muon)
    assert (our_dtypes, their_dtypes) == ({torch.float32}, {torch.bfloat16})
    assert (ours - theirs).norm() < 0.03 * theirs.norm()
