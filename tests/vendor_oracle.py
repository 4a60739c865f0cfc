"""What the tests of the simulated attention ops share."""

import torch

TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}
TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)


def reference(q, k, v, visible=None, bias=0.0, scale=1.0, sink=None, dropout=1.0):
    """`dropout` multiplies the weights after the softmax."""
    k, v = (x.double().repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q.double() @ k.mT * scale + bias
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    lse = scores.logsumexp(-1, keepdim=True)
    if sink is not None:
        lse = torch.logaddexp(lse, sink.view(-1, 1, 1))
    return ((scores - lse).exp() * dropout) @ v, lse


def bits_of(mask, *shape):
    """The first bits of a dropout mask, of which the lowest in each byte comes first."""
    bits = (mask.cpu().long()[:, None] >> torch.arange(8)) % 2
    return bits.flatten()[: torch.Size(shape).numel()].view(shape).double()


def moved(npu, arguments):
    return {name: x.to(npu) if torch.is_tensor(x) else x for name, x in arguments.items()}


def assert_near(actual, expected, dtype=torch.float16):
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(actual.cpu().double(), expected, atol=tolerance, rtol=tolerance)
