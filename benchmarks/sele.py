"""Time and peak memory of sele_loss with its gradient, against the sum over all pairs."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import torchsets as ts
from timing import extra_megabytes, in_new_process, seconds


def pairwise(s: Tensor, losses: Tensor) -> Tensor:
    return (losses * torch.nn.functional.softplus(s[None] - s[:, None]).mean(1)).mean()


def measure(rows: int, surrogate: str, spread: float, device: str) -> str:
    torch.manual_seed(0)
    s = (spread * torch.randn(rows, device=device)).requires_grad_()
    losses = (torch.rand(rows, device=device) < 0.3).float()

    def gradient(loss: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return torch.autograd.grad(loss(s, losses), s)[0]

    own = partial(ts.sele_loss, surrogate=surrogate)
    time, memory = seconds(partial(gradient, own)), extra_megabytes(partial(gradient, own), device)
    line = f"{rows:>8}{surrogate:>10}{spread:>8g}{1000 * time:>10.1f}{memory:>6.0f}"
    if rows > 10000:
        return line
    exact = gradient(pairwise)
    error = (gradient(own) - exact).abs().max() / exact.abs().max()
    ratio = seconds(partial(gradient, pairwise)) / time
    return f"{line}  {ratio:.0f} times faster than pairs; gradient error {error:.0e}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print(f"{'rows':>8}{'surrogate':>10}{'spread':>8}{'ms':>10}{'MB':>6}")
    for case in [
        (10**4, "logistic", 1),
        (10**4, "logistic", 1e4),
        (10**6, "logistic", 1),
        (10**6, "logistic", 1e4),
        (10**6, "hinge", 1),
    ]:
        print(in_new_process(measure, *case, device), flush=True)
