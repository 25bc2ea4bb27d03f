import pytest
import torch
import torch.nn.functional as F

from slimc.distributed.process_group import ProcessGroup
from slimc.train.soap import SoapPreconditioner
from slimc.utils.device import DeviceConfig

CPU = DeviceConfig(torch.device("cpu"), bfloat16=False)
UNLIMITED_MULTIPLY_ADDS = 1e12


def fit_weight(weight, compute_loss, multiply_adds, steps=60):
    weight = weight.clone().requires_grad_()
    optimizer, preconditioner = (
        torch.optim.Adam([weight], fused=True),
        SoapPreconditioner([weight], multiply_adds, CPU, ProcessGroup()),
    )
    for step in range(steps):
        optimizer.zero_grad()
        compute_loss(weight).backward()
        optimizer.param_groups[0]["lr"] = 0.05 * (1 - step / steps)
        with preconditioner.precondition_step(optimizer, step):
            optimizer.step()
    return weight.detach()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kernel, operator", [((), F.linear), ((3,), F.conv1d), ((3, 2), F.conv2d)])
def test_soap_with_correlated_channels_beats_adam(seed, kernel, operator):
    torch.manual_seed(seed)
    mixing = torch.logspace(0, -2, 12)[:, None] * torch.linalg.qr(torch.randn(12, 12)).Q
    x = (torch.randn(256, *(side + 2 for side in kernel), 12) @ mixing).movedim(-1, 1)
    expected = 0.2 * torch.randn(5, 12, *kernel)

    def compute_loss(weight):
        return operator(x, weight - expected).square().mean()

    rotated, plain = (
        compute_loss(fit_weight(torch.zeros_like(expected), compute_loss, multiply_adds))
        for multiply_adds in (UNLIMITED_MULTIPLY_ADDS, 0)
    )
    assert rotated < plain / 2


def test_soap_with_low_compute_budget_skips_large_axes():
    weight = torch.zeros(300, 20, 3, 3, requires_grad=True)
    axis_sizes = [
        sorted(
            {
                len(matrix)
                for matrix in SoapPreconditioner([weight], positions * weight.numel(), CPU, ProcessGroup()).state
            }
        )
        for positions in (10, 500, 5000)
    ]
    assert axis_sizes == [[], [9, 20], [9, 20, 300]]


def test_soap_step_with_gradient_overflow_leaves_weights_unchanged():
    weight = torch.randn(4, 6, requires_grad=True)
    before, preconditioner = (
        weight.detach().clone(),
        SoapPreconditioner([weight], UNLIMITED_MULTIPLY_ADDS, CPU, ProcessGroup()),
    )
    weight.grad = torch.full_like(weight, torch.inf)
    with preconditioner.precondition_step(torch.optim.Adam([weight]), 0):
        pass
    assert torch.equal(weight, before) and all(matrix.isfinite().all() for matrix in preconditioner.state)
