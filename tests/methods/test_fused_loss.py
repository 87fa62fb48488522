"""The hand-written gradient, against autograd. All scripts have the same copy of it."""

import pytest
import torch
import torch.nn.functional as F
from helpers import relative_error

import cope
from common.model import Output

N, WIDTH, VOCABULARY = 50, 16, 96


def loss_fn(logp, entropy, token):
    return (token["weight"] * (logp.exp() + logp * entropy + entropy**2)).sum(), {}


def factors(device, dtype, head_is, softcap):
    """Return the leaves, and a function that gives a micro-batch's output."""
    torch.manual_seed(0)
    hidden = torch.randn(N, WIDTH).to(device).requires_grad_()
    head = torch.randn(VOCABULARY, WIDTH).to(device).requires_grad_(head_is != "frozen")

    def output():
        joined = torch.cat([head[:, :-1], head[:, -1:]], dim=1)  # as with a bias
        return Output(hidden.to(dtype), joined if head_is == "no leaf" else head, softcap)

    return [leaf for leaf in (hidden, head) if leaf.requires_grad], output


@pytest.mark.parametrize("softcap", [None, 3.0])
@pytest.mark.parametrize("head_is", ["trained", "frozen", "no leaf"])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
def test_the_gradients_of_two_micro_batches_are_autograds(
    device, monkeypatch, dtype, bound, head_is, softcap
):
    monkeypatch.setattr("common.model.output.LOSS_TOKENS", 16)
    leaves, output = factors(device, dtype, head_is, softcap)
    token = {"id": torch.randint(VOCABULARY, (N,)), "weight": torch.randn(N)}
    token = {k: v.to(device) for k, v in (token | {"temperature": 0.5 + torch.rand(N)}).items()}
    logits = output().logits() / token["temperature"][:, None]
    logp = -F.cross_entropy(logits, token["id"], reduction="none")
    loss, _ = loss_fn(logp, -(logits.softmax(1) * logits.log_softmax(1)).sum(1), token)
    expected = torch.autograd.grad(2 * loss, leaves)
    for _ in range(2):
        actual, terms = cope.fused_backward(loss_fn, output(), token)
    assert relative_error(actual, logp.detach()) < bound
    assert relative_error(cope.logprobs(output(), token), logp.detach()) < bound
    assert terms["loss"] == pytest.approx(loss.item(), rel=bound)
    for leaf, gradient in zip(leaves, expected, strict=True):
        assert relative_error(leaf.grad, gradient) < bound
