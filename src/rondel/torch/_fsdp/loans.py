"""Lends whole copies of parameters to initializers, and takes this rank's parts back.

A loan has memory from its first use until that is needed for another. It is gathered again if it is
used after that. Every rank runs the same initializers, and so gathers at the same points.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rondel.torch import _internals
from rondel.torch._comm import dtensors

_FILLER = 0x5B
"""Each byte of a tensor of integers has this value until something writes it. Floats are NaN."""


def fill(tensor: Tensor) -> None:
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(torch.nan)
    else:
        tensor.detach().view(-1).view(torch.uint8).fill_(_FILLER)


def is_unwritten(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return bool(tensor.numel() and (tensor.reshape(-1).view(torch.uint8) == _FILLER).all())


class _Loan(nn.Parameter):
    lender: "Lender"
    original: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        loans = [t for t in _internals.tensors_in(args, kwargs) if isinstance(t, _Loan)]
        with _internals.plain_tensors():
            loans[0].lender.fetch(loans)
            return function(*args, **kwargs or {})


class Lender:
    def __init__(self, model: nn.Module, wanted: set[int]) -> None:
        """Only the parameters whose ids are `wanted` take what is written into their loans."""
        self._model, self._wanted, self._untouched = model, wanted, set(wanted)
        self._loans: dict[int, _Loan] = {}
        self._whole: dict[int, _Loan] = {}
        """The loans that have memory, by their ids, with the one that was used last at the end."""
        # The budget must be the same on all ranks, though their parts differ in size.
        shares = (p.numel() * p.itemsize // dtensors.count_parts(p) for p in model.parameters())
        self._budget = sum(shares) // 2

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        tables = {module: _internals.own_parameters(module) for module in self._model.modules()}
        for module, table in tables.items():
            _internals.set_own_parameters(module, _Table(table, self))
        try:
            yield
            with _internals.plain_tensors():
                for loan in list(self._whole.values()):
                    self._take_back(loan)
        finally:
            for module, table in tables.items():
                _internals.set_own_parameters(module, table)

    def lend(self, parameter: Tensor | None) -> Tensor | None:
        if parameter is None or (
            id(parameter) in self._wanted and not dtensors.is_dtensor(parameter)
        ):
            return parameter
        if id(parameter) not in self._loans:
            empty = torch.empty(0, dtype=parameter.dtype, device=parameter.device)
            loan = self._loans[id(parameter)] = _Loan(empty, parameter.requires_grad)
            loan.lender, loan.original = self, parameter
        return self._loans[id(parameter)]

    def fetch(self, loans: list[_Loan]) -> None:
        """Give these loans their values, and take back others until the rest fit the budget."""
        wanted = {id(loan): loan for loan in loans}
        if missing := [loan for key, loan in wanted.items() if self._whole.pop(key, None) is None]:
            held = sum(loan.nbytes for loan in self._whole.values())
            for other in list(self._whole.values()):
                if held > self._budget and not _internals.share_storage([other]):
                    held -= other.nbytes
                    self._take_back(other)
        for loan in missing:
            loan.data = self._values_of(loan.original)
        self._whole |= wanted

    def _values_of(self, parameter: Tensor) -> Tensor:
        if id(parameter) not in self._untouched:
            return dtensors.whole_of(parameter).detach().clone()
        self._untouched.remove(id(parameter))
        fill(whole := torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device))
        return whole

    def _take_back(self, loan: _Loan) -> None:
        del self._whole[id(loan)]
        if id(loan.original) in self._wanted:
            dtensors.assign(loan.original, loan.detach())
        loan.data = loan.new_empty(0)


class _Table(dict):
    """Takes the place of a module's table of parameters, and hands out what the lender lends."""

    def __init__(self, table: dict[str, Any], lender: Lender) -> None:
        super().__init__(table)
        self._lender = lender

    def __getitem__(self, name: str) -> Any:
        return self._lender.lend(super().__getitem__(name))

    def __setitem__(self, name: str, value: Any) -> None:
        """The optimizer holds the parameter that is here, so a new one only gives its values."""
        whole = self.get(name)
        if whole is not None and value is not None and whole.shape == value.shape:
            whole.detach().copy_(value)
        elif whole is not value:
            raise ValueError(f"an initializer must not add, remove or resize the parameter {name}")

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        return ((name, self[name]) for name in self)

    def values(self) -> Any:
        return (self[name] for name in self)
