"""Calls of the operations whose kernels are replaced on a GPU."""

import torch
from torch.nn import functional


def _cross_entropy(x, *, ignored=1, weighted=False, **options):
    target = torch.arange(x[:, 0].numel(), device=x.device).view_as(x[:, 0]) % 3 if ignored else x[:, 0].long() * 0
    weight = x.new_tensor([0.5, 2, 3]) if weighted else None
    return functional.cross_entropy(x, target, weight, ignore_index=ignored, **options)


# Each is given volumes of (2, 3, 5, 7, 6).
OPERATIONS = {
    "cross-entropy, mean": _cross_entropy,
    "cross-entropy, weighted and smoothed": lambda x: _cross_entropy(x, weighted=True, label_smoothing=0.1),
    "cross-entropy, tokens": lambda x: _cross_entropy(x[:, :, 0, 0], weighted=True, reduction="sum"),
    "cross-entropy, each": lambda x: _cross_entropy(x[:, :, 0], reduction="none"),
    "cross-entropy, all ignored": lambda x: _cross_entropy(x, ignored=0),
    "adaptive max, signals": lambda x: functional.adaptive_max_pool1d(x[:, :, 0, 0], 1),
    "adaptive max, images": lambda x: functional.adaptive_max_pool2d(x[:, :, 0], (3, 4)),
    "adaptive max, volumes": lambda x: functional.adaptive_max_pool3d(x, (2, 3, 4)),
    "max, volumes": lambda x: functional.max_pool3d(x, 3, 2, 1, ceil_mode=True),
    "max, channels last": lambda x: functional.max_pool3d(x.contiguous(memory_format=torch.channels_last_3d), 2),
    "adaptive mean, signals": lambda x: functional.adaptive_avg_pool1d(x[0, :, 0, 0], 4),
    "adaptive mean, images": lambda x: functional.adaptive_avg_pool2d(x[:, :, 0], (3, 8)),
    "adaptive mean, volumes": lambda x: functional.adaptive_avg_pool3d(x, (2, 7, 4)),
    "mean, volumes": lambda x: functional.avg_pool3d(x, 2),
    "mean, padded": lambda x: functional.avg_pool3d(x, (3, 2, 3), (2, 1, 2), 1, ceil_mode=True),
    "mean, padding left out": lambda x: functional.avg_pool3d(x, 3, 2, 1, count_include_pad=False),
    "mean, own divisor": lambda x: functional.avg_pool3d(x[0], 3, 2, 1, divisor_override=5),
}


def kernel_results(device):
    """Return each operation's output, and the gradient of its input, in float64."""
    results, generator = {}, torch.Generator().manual_seed(0)
    for name, operation in OPERATIONS.items():
        x = torch.randn(2, 3, 5, 7, 6, dtype=torch.float64, generator=generator).to(device).requires_grad_()
        output = operation(x)
        output.backward(torch.randn(output.shape, dtype=torch.float64, generator=generator).to(device))
        results[name] = output.detach().cpu(), x.grad.cpu()
    return results
