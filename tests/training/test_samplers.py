"""Windows, and what each of the seven samplers draws."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parallel_trainer.config.sequences import Sampler
from parallel_trainer.data.samplers import WindowSampler
from parallel_trainer.data.targets import Targets
from parallel_trainer.runtime.windows import CENTRE, Cutter

STARTS = np.array([0, 5, 13, 20])  # three videos
LABELS = np.zeros((20, 2))
LABELS[[0, 4], 0] = LABELS[8:20, 1] = 1


def draw(count, size, length=3, step=1, boundary=False, seed=0, **config):
    targets, rng = Targets("multilabel", (2,), 2, values=LABELS), np.random.default_rng(seed)
    sampler = WindowSampler(
        Sampler(**config), Cutter(STARTS, length, step), boundary, np.arange(20), size, targets, rng
    )
    return list(itertools.islice(sampler.batches(), count))


def firsts(batches):
    return [int(row) for batch in batches for row in batch.frames[:, 0]]


def test_a_position_outside_repeats_the_last_frame_inside():
    assert (Cutter(STARTS, 4, 2).starting(np.array([1])) + 1).tolist() == [[2, 4, 4, 4]]


@given(st.lists(st.integers(1, 12), min_size=1, max_size=4), st.integers(1, 6), st.integers(-4, 4).filter(bool))
def test_windows_stay_in_their_video_and_fit_exactly_when_no_frame_repeats(lengths, length, step):
    starts = np.cumsum([0, *lengths])
    cutter, rows = Cutter(starts, length, step), np.arange(starts[-1])
    for ending, windows in ((False, cutter.starting(rows)), (True, cutter.ending(rows)[:, ::-1])):
        for row, window in zip(rows, windows, strict=True):
            video = next(range(a, b) for a, b in itertools.pairwise(starts) if a <= row < b)
            inside = [frame for k in range(length) if (frame := row + k * (-step if ending else step)) in video]
            assert window.tolist() == inside + inside[-1:] * (length - len(inside))
            assert (row in cutter.fitting(rows, ending=ending)) == (len(inside) == length)


@pytest.mark.parametrize(
    ("boundary", "eligible"), [(False, [0, 1, 2, *range(5, 11), *range(13, 18)]), (True, range(20))]
)
def test_permuted_visits_every_eligible_start_again_and_again(boundary, eligible):
    drawn, count = firsts(draw(10, 4, boundary=boundary, name="permuted")), len(eligible)
    assert sorted(drawn[:count]) == sorted(drawn[count : 2 * count]) == list(eligible)
    assert drawn[:count] != drawn[count : 2 * count]
    replaced = firsts(draw(100, 4, boundary=boundary, name="permuted", replacement=True))
    assert set(replaced[:count]) < set(replaced) == set(eligible)


@pytest.mark.parametrize("boundary", [False, True])
def test_balanced_ends_each_window_on_the_drawn_frame(boundary):
    (batch,) = draw(1, 2000, boundary=boundary, name="balanced")
    ends = batch.frames[:, -1]
    assert LABELS[ends].mean(0) == pytest.approx([0.5, 0.5], abs=0.04)
    assert set(ends[ends < 5]) == ({0, 4} if boundary else {4})


def test_sequential_streams_one_video_per_slot_and_masks_past_its_end():
    batches, started = draw(12, 2, name="sequential"), []
    for slot in range(2):
        visits = []
        for batch in batches:
            if not batch.continues[slot]:
                visits.append(([], set()))
                started.append(int(batch.frames[slot, 0]))
            visits[-1][0].extend(batch.frames[slot][batch.counts[slot]])
            visits[-1][1].add(batch.seeds[slot])
        for frames, seeds in visits[:-1]:
            assert frames in [list(range(a, b)) for a, b in itertools.pairwise(STARTS)]
            assert len(seeds) == 1  # one crop and flip for the whole video
    assert np.ptp(np.unique(started, return_counts=True)[1]) <= 1


def test_sequential_batch_goes_on_with_the_next_video_or_pads():
    by_video = [[0, 2], [5, 7, 9], [13, 15, 17]]
    drawn = firsts(draw(2, 4, name="sequential_batch", stride=2))
    assert drawn in [list(itertools.chain(*order)) for order in itertools.permutations(by_video)]
    padded = draw(3, 4, name="sequential_batch", stride=2, at_end="pad")
    assert sorted(batch.frames[batch.counts.all(1), 0].tolist() for batch in padded) == by_video
    assert {len(batch.frames) for batch in padded} == {4}


def arrivals(monkeypatch):
    """Number the windows in the order of their arrival, and return what the memory holds at each draw."""
    held = []
    monkeypatch.setattr(WindowSampler, "_sequential_starts", lambda _: itertools.count())
    recalled = WindowSampler._recalled
    monkeypatch.setattr(
        WindowSampler, "_recalled", lambda self, memory: held.append(list(memory)) or recalled(self, memory)
    )
    return held


def test_replay_memory_drops_the_oldest(monkeypatch):
    held = arrivals(monkeypatch)
    batches = draw(4, 2, name="replay_memory", memory_size=5)
    assert held == [[0, 1], [0, 1, 2, 3], [1, 2, 3, 4, 5], [3, 4, 5, 6, 7]]
    assert all(len(set(firsts([batch])) & set(memory)) == 2 for batch, memory in zip(batches, held, strict=True))


def test_adaptive_memory_doubles_its_spacing(monkeypatch):
    held = arrivals(monkeypatch)
    draw(5, 2, name="adaptive_memory", memory_size=4)
    assert held == [[0, 1], [0, 1, 2, 3], [0, 2, 4], [0, 2, 4, 6], [0, 4, 8]]


@pytest.mark.parametrize("seed", [0, 1])
def test_uniformly_spaced_draws_nothing_at_random(seed):
    first, second = draw(2, 9, length=1, seed=seed, name="uniformly_spaced", windows=3)
    assert firsts([first]) == firsts([second]) == [0, 2, 4, 5, 9, 12, 13, 16, 19]
    assert set(first.seeds) == {CENTRE}
