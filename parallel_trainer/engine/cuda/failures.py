"""Turns a GPU's usual failures into errors that name the cause and the fix."""

import re

import torch

from parallel_trainer.support.errors import LESS_MEMORY, InputError, MachineError

_NO_KERNEL = re.compile(r"(.+?) does not have a deterministic implementation")

# By words of torch's message, what is wrong with the user's code.
_FAULTS = {
    "Cannot re-initialize CUDA in forked subprocess": (
        "Your code uses CUDA while it is imported, or while the data is loaded, and workers cannot start after that. "
        "Leave tensors and modules on the CPU there: the trainer moves the model, the loss module and each batch."
    ),
    "device-side assert triggered": (
        "A kernel on the GPU met a value outside its range, such as a class or a token that the model has no place "
        "for. Train without --gpus to see which."
    ),
}
_TWO_DEVICES = re.compile(r"to be on the same device|not at the same device|Input type \(.*cuda.*should be the same")
_ONE_DEVICE = (
    "The trainer moves the model's parameters and buffers, the loss module and each batch to the GPU that --gpus "
    "names, and uses the CPU without it. Make other tensors with device=x.device, or register them as buffers."
)


def explain_gpu_error(error: Exception) -> Exception:
    """Return `error` itself if it is no failure of a GPU."""
    where = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
    # A built-in loss turns its kernel's error into one about shapes, so look behind it too.
    for cause in (one for one in (error, error.__context__) if isinstance(one, RuntimeError)):
        text = str(cause)
        if isinstance(cause, torch.OutOfMemoryError):
            return MachineError(
                f"The GPU ran out of memory: {'. '.join(text.split('. ')[:2]).rstrip('.')}.{where}\n"
                f"{LESS_MEMORY} Or put fewer workers on each GPU with --threads."
            )
        if found := _NO_KERNEL.match(text):
            return InputError(
                f"{found[1]} has no deterministic kernel on the GPU, so the result could not be repeated.{where}\n"
                "Replace the operation (the documentation of torch.use_deterministic_algorithms lists them), or "
                "train without --gpus.",
                "model",
            )
        if fault := next((fault for words, fault in _FAULTS.items() if words in text), None):
            return InputError(fault + where, "model")
        if _TWO_DEVICES.search(text):
            error.add_note(_ONE_DEVICE)  # the traceback shows which tensor it is
            break
    return error
