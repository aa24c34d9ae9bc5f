"""Splits a shard's record for a stack: into constants, random draws, and what depends on a member's data or weights."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import torch

from parallel_trainer.training.replay.record import NotRecordable, Record, Step, View, views_in, with_views
from parallel_trainer.training.replay.shard_record import ShardRecord

_ALIGNMENT = 64  # elements


class Parts(NamedTuple):
    """The inputs of `main` are the shard's, then the outputs of `noise`, of `constants`, and then the `spans`."""

    main: Record
    noise: Record
    constants: Record
    spans: list[View]  # of the blocks that outlive the shard, apart from the weights


def parts_of(recorded: ShardRecord) -> Parts:
    record = recorded.record
    made = {view.block: view for view in views_in([step.results for step in record.steps])}
    varying = {view.block for view in record.inputs} | record.outside.keys()
    drawn: set[int] = set()
    passed: dict[int, View] = {}  # from the early steps to the main ones
    early, main = [], []
    for step in record.steps:
        blocks = {view.block for view in step.reads}
        if blocks.isdisjoint(varying) and passed.keys().isdisjoint(step.writes):
            early.append(step)
            drawn |= step.changes if step.draws or blocks & drawn else set()
        elif step.draws:
            raise NotRecordable("what it draws depends on a tensor's values")
        else:
            passed |= {block: made[block] for block in blocks - varying}
            main.append(step)
            varying |= step.changes
    passed |= {view.block: made[view.block] for view in record.outputs if view.block not in varying}
    noise = Record([], {}, early, [view for block, view in passed.items() if block in drawn]).pruned()
    constants = Record([], {}, [step for step in early if not step.changes & drawn], [])
    constants = replace(constants, outputs=[view for block, view in passed.items() if block not in drawn])

    numbers = itertools.count(1 + max([*made, *varying]))
    overwritten = {block for step in main for block in step.writes}
    kept = [replace(view, block=next(numbers)) if view.block in overwritten else view for view in constants.outputs]
    pairs = zip(kept, constants.outputs, strict=True)
    copies = [Step(torch.ops.aten.clone.default, (own,), {}, view) for own, view in pairs if own != view]
    spans: dict[View, View] = {}

    def on_its_span(view: View) -> View:
        if view.block not in record.outside or view.block == recorded.weights:
            return view
        before = view.offset % _ALIGNMENT
        span = View(view.block, (before + view.extent,), (1,), view.offset - before, view.dtype)
        own = spans.setdefault(span, replace(span, block=next(numbers), offset=0))
        return replace(view, block=own.block, offset=before)

    steps = [replace(s, args=with_views(s.args, on_its_span), kwargs=with_views(s.kwargs, on_its_span)) for s in main]
    outputs = with_views(record.outputs, on_its_span)
    inputs = [*record.inputs, *noise.outputs, *kept, *spans.values()]
    return Parts(Record(inputs, {}, [*copies, *steps], outputs), noise, constants, list(spans))
