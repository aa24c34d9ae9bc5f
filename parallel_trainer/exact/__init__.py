"""The arithmetic of `train.portable`, whose bits follow from the operands alone.

While it is switched on, each of torch's operators either has only one right answer, or is computed by a rule of this
package, or is refused. The rules use single IEEE operations in a fixed order, matrix products that are exact and so
have no order, and functions that are correctly rounded.
"""

from parallel_trainer.exact.dispatch import in_this_thread, is_on, replacement, switch

__all__ = ["in_this_thread", "is_on", "replacement", "switch"]
