"""Refuses a model that cannot fit in memory while it is being built, before its weights are drawn."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from parallel_trainer.runtime.weights import is_dense
from parallel_trainer.support.errors import InputError
from parallel_trainer.support.machine import gibibytes, usable_memory

_COPIES = 2  # the factory's weights, and the flat ones
_SMALL_BYTES = 2**20  # of a parameter that is not worth a look at the limits


@contextmanager
def limited_size() -> Iterator[None]:
    sizes: dict[int, int] = {}

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if not nn.parameter.is_lazy(parameter) and is_dense(parameter) and parameter.is_cpu:
            sizes[parameter.data_ptr()] = parameter.nbytes  # memory that is used again counts once
            if parameter.nbytes > _SMALL_BYTES and _COPIES * sum(sizes.values()) > usable_memory():
                raise _too_large(
                    f"weights take {gibibytes(sum(sizes.values()))} or more, and are needed twice to start"
                )

    hook = nn.modules.module.register_module_parameter_registration_hook(count)
    try:
        yield
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise
        raise _too_large("weights cannot be allocated") from None
    finally:
        hook.remove()


def _too_large(reason: str) -> InputError:
    memory = gibibytes(usable_memory())
    return InputError(f"The model's {reason}; {memory} of memory are at hand. Check its sizes.", "model")
