"""Adam in the eigenbases of each layer's gradients, after SOAP (Vyas et al., 2024).

Channels are strongly correlated, so plain Adam's updates concentrate in a few directions. In the eigenbasis, each
direction gets its own step size.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from slimc.distributed.process_group import ProcessGroup
from slimc.utils.device import DeviceConfig

type Bases = dict[int, Tensor]  # square matrices, keyed by the axis of a weight viewed as (outputs, kernel, inputs)

_AXIS_SIZE_LIMITS = (512, 256, 128, 64, 32)
_PRODUCTS_PER_STEP = 2.5  # rotation, inverse rotation, and the moment update on every second step
_MAX_COST_FRACTION = 0.4  # fraction of the multiply-adds of a batch's forward pass
_FIRST_REFRESHES, _REFRESH_STEPS = (0, 3, 9), 20
_MOMENT_UPDATE_RATE = 0.05
_UPDATE_GAIN = 1.5  # learning rate multiplier: an update spread over all directions perturbs the outputs less


def _reshape_to_blocks(weight: Tensor) -> Tensor:
    return weight.movedim(1, -1).reshape(len(weight), -1, weight.shape[1])


def _rotate_tensor(weight: Tensor, bases: Bases) -> Tensor:
    x = _reshape_to_blocks(weight)
    for axis, basis in bases.items():
        x = x @ basis if axis == 2 else basis.T @ x if axis == 1 else (basis.T @ x.flatten(1)).view(x.shape)
    return x.view(weight.movedim(1, -1).shape).movedim(-1, 1)


def _select_axes(weight: Tensor, max_axis_size: int) -> dict[int, int]:
    """Return {axis: size} for the axes to rotate, up to `max_axis_size`.

    Depthwise filters are independent, so they are not rotated.
    """
    if weight.dim() < 2 or weight.shape[1] == 1:
        return {}
    return {axis: size for axis, size in enumerate(_reshape_to_blocks(weight).shape) if 1 < size <= max_axis_size}


def _select_axis_size_limit(weights: Sequence[Tensor], multiply_adds: float) -> int:
    def compute_cost(max_axis_size: int) -> float:
        return _PRODUCTS_PER_STEP * sum(
            weight.numel() * sum(_select_axes(weight, max_axis_size).values()) for weight in weights
        )

    return next(
        (
            max_axis_size
            for max_axis_size in _AXIS_SIZE_LIMITS
            if compute_cost(max_axis_size) <= _MAX_COST_FRACTION * multiply_adds
        ),
        0,
    )


class SoapPreconditioner:
    """Preconditions Adam's steps. Its cost is bounded by a fraction of `multiply_adds`, one batch's forward pass."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        multiply_adds: float,
        device_config: DeviceConfig,
        process_group: ProcessGroup,
    ) -> None:
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        max_axis_size, self._device_config, self._process_group = (
            _select_axis_size_limit(trained, multiply_adds),
            device_config,
            process_group,
        )
        self._weights = [weight for weight in trained if _select_axes(weight, max_axis_size)]
        sizes = [(weight, _select_axes(weight, max_axis_size).items()) for weight in self._weights]
        self._moments = [{axis: weight.new_zeros(n, n) for axis, n in axes} for weight, axes in sizes]
        self._bases = [{axis: torch.eye(n, device=weight.device) for axis, n in axes} for weight, axes in sizes]

    @property
    def state(self) -> list[Tensor]:
        """The moments and bases. They are updated in place, so a checkpoint can be copied into them."""
        return [matrix for matrices in (*self._moments, *self._bases) for matrix in matrices.values()]

    @contextmanager
    def precondition_step(self, optimizer: torch.optim.Optimizer, step: int) -> Iterator[None]:
        """Wrap one `optimizer` step.

        Adam gets rotated gradients and zeroed weights, so each weight then holds the rotated update, which is rotated
        back and added to the previous weight.
        """
        refreshes = step in _FIRST_REFRESHES or step % _REFRESH_STEPS == 0
        if step <= _FIRST_REFRESHES[-1] or step % 2 == 0:
            self._update_moments()
        if refreshes and self._weights:
            self._update_bases(optimizer)
        pending = []
        with torch.no_grad(), self._create_autocast():
            for weight, bases in zip(self._weights, self._bases, strict=True):
                if (gradient := weight.grad) is not None:
                    # Mask filters with a zero gradient, which rounding errors in the rotation would otherwise change.
                    has_gradient = gradient.sum(tuple(range(1, weight.dim())), keepdim=True) != 0
                    pending.append((weight, bases, weight.clone(), has_gradient))
                    gradient.copy_(_rotate_tensor(gradient, bases))
                    weight.zero_()
        yield
        with torch.no_grad(), self._create_autocast():
            for weight, bases, previous_weight, has_gradient in pending:
                update = _rotate_tensor(weight, {axis: basis.T for axis, basis in bases.items()})
                torch.addcmul(
                    previous_weight, update.to(weight), has_gradient.to(weight), value=_UPDATE_GAIN, out=weight
                )

    def _create_autocast(self) -> AbstractContextManager[None]:
        """Enable autocast only for bfloat16, since scaled gradients would overflow float16."""
        return self._device_config.autocast(self._device_config.bfloat16)

    def _update_moments(self) -> None:
        with self._create_autocast():
            for weight, moments in zip(self._weights, self._moments, strict=True):
                for axis, moment in moments.items() if weight.grad is not None else ():
                    rows = _reshape_to_blocks(weight.grad).movedim(axis, 0).flatten(1)  # type: ignore[arg-type]
                    products = (rows @ rows.T).float()
                    moment.lerp_((products / products.trace()).nan_to_num_(0.0, 0.0, 0.0), _MOMENT_UPDATE_RATE)

    def _update_bases(self, optimizer: torch.optim.Optimizer) -> None:
        """Recompute the eigenbases and rotate Adam's moments into them.

        Eigenvectors are not unique, so all ranks use those of rank 0.
        """
        eigenbases = [
            {axis: torch.linalg.eigh(_regularize_moment(moment)).eigenvectors.cpu() for axis, moment in moments.items()}
            for moments in (self._moments if self._process_group.is_leader else ())
        ]
        for weight, bases, new_bases in zip(
            self._weights, self._bases, self._process_group.broadcast_object(eigenbases), strict=True
        ):
            basis_changes = {axis: basis.T @ new_bases[axis].to(basis) for axis, basis in bases.items()}
            if state := optimizer.state.get(weight):
                state["exp_avg"].copy_(_rotate_tensor(state["exp_avg"], basis_changes))
                squares = {axis: change.square() for axis, change in basis_changes.items()}
                state["exp_avg_sq"].copy_(_rotate_tensor(state["exp_avg_sq"], squares))
            for axis, basis in bases.items():
                basis.copy_(new_bases[axis])


def _regularize_moment(moment: Tensor) -> Tensor:
    """Add distinct values to the diagonal, since `eigh` can fail to converge on many equal eigenvalues."""
    return moment + torch.linspace(1e-9, 2e-9, len(moment), device=moment.device).diag()
