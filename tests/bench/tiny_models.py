"""Models for `--only path:`, and backends that are wrong on purpose."""

import os
import signal

import torch
from torch._dynamo import register_backend
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop


class Tiny(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        self.calls += 1
        return self.linear(x).tanh()

    def get_example_inputs(self):
        return (torch.randn(3, 4, requires_grad=True),)


class Dropout(Tiny):
    def forward(self, x):
        return torch.nn.functional.dropout(self.linear(x))


class Float32Only(Tiny):
    def forward(self, x):
        return self.linear(x.float())


class NotANumber(Tiny):
    def forward(self, x):
        return self.linear(x) * torch.nan


class Masked(Tiny):
    def forward(self, x):
        return self.linear(x).masked_fill(x > 1, -torch.inf)

    def get_example_inputs(self):
        return torch.tensor([[0.0, 1.0, 2.0, 0.5]])


class Unrepeatable(Tiny):
    generator = torch.Generator()

    def forward(self, x):
        return x + 1e-5 * torch.rand(3, 4, generator=self.generator)


class ReturnsNothing(Tiny):
    def forward(self, x):
        return None


class Killed(Tiny):
    def forward(self, x):
        os.kill(os.getpid(), signal.SIGKILL)


class ShowsEnvironment(Tiny):
    def __init__(self):
        super().__init__()
        print("AKG is", os.environ.get("TORCHINDUCTOR_USE_AKG"))


class NoInputs(torch.nn.Module):
    pass


def _altering(change):
    return lambda graph, _inputs: lambda *args: [change(output) for output in graph(*args)]


def _doubling_backward(graph, _inputs):
    def backward(args):
        return [None if gradient is None else 2 * gradient for gradient in graph(*args)]

    backward._boxed_call = True
    return backward


def _broken(_graph, _inputs):
    raise RuntimeError("no kernel")


register_backend(_altering(lambda output: output * 1.01), name="one_percent_off")
register_backend(_altering(lambda output: -output), name="negating")
register_backend(_altering(lambda output: output[None]), name="reshaping")
register_backend(_altering(lambda output: output.double()), name="widening")
register_backend(_broken, name="broken")
register_backend(
    aot_autograd(fw_compiler=boxed_nop, bw_compiler=_doubling_backward),
    name="wrong_backward",
)
