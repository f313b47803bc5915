"""What `convert` makes of Hugging Face's `Conv1D`. It is imported only once a model has one."""

import torch
from transformers import pytorch_utils

from twin8.common.tensor import Block
from twin8.nn import functions
from twin8.nn.layer import Fp8Layer
from twin8.nn.operands import result_dtype


class Conv1D(Fp8Layer, pytorch_utils.Conv1D):  # type: ignore[misc]
    """Its weight stays [in, out], which is what checkpoints and adapters expect."""

    __module__ = "twin8.nn.conv1d"  # saved models name the class, so this must never change

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight.t()
        call = self._call(x, weight, result_dtype(x, weight))
        return functions.linear(x, weight, self.bias, call)

    def _stored_block(self) -> Block:
        return super()._stored_block()[::-1]

    def __repr__(self) -> str:
        inputs, outputs = self.weight.shape
        return f"Conv1D(nf={outputs}, nx={inputs}, recipe={self.recipe!r})"
