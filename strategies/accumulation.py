"""Cases for the accumulation family."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases.accumulation import (
    IGNORED_LABEL,
    AccumulationCase,
    InnerLoop,
    LoaderCase,
    RunOut,
    TokenCase,
)
from gradoracle.cases.window import CountChange
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.training import draw_steps
from gradoracle.strategies.window import draw_interruptions, draw_other_count

# Powers of two, so that splitting a loss rounds nothing by itself.
_SHARES = ((0.5, 0.5), (0.5, 0.25, 0.25))


@st.composite
def accumulation_cases(draw: st.DrawFn, space: Space) -> AccumulationCase:
    microbatches = pick(draw, (1, 2, 2, 3, 3, 4, 5, 7))
    loss_scale = space.choose(draw, "loss_scale")
    scale = min(1.0, 8 / loss_scale) if space.dtype == "float16" else 1 / loss_scale
    later = microbatches
    if space.choose(draw, "count_change"):
        later = draw_other_count(draw, microbatches)
    steps = draw_steps(draw, space, scale, loss_scale, max(microbatches, later))
    windows = steps.windows
    first = between(draw, 1, len(windows) - 1) if later != microbatches and windows[1:] else None
    change = CountChange(window=first, microbatches=later) if first else None
    lengths = [later if first and step >= first else microbatches for step in range(len(windows))]
    if lengths[-1] > 1 and space.choose(draw, "short_window"):
        lengths[-1] = between(draw, 1, lengths[-1] - 1)
    windows = tuple(window[:length] for window, length in zip(windows, lengths, strict=True))
    steps = replace(steps, windows=windows, microbatches=microbatches)
    early_syncs: tuple[int, ...] = ()
    if microbatches > 1 and space.choose(draw, "early_sync"):
        early_syncs = tuple(position for position in range(microbatches - 1) if sometimes(draw))
    accumulation_dtype = space.choose(draw, "accumulation_dtype")
    communication_dtype = space.choose(draw, "communication_dtype")
    inspect = pick(draw, (False, True, True))
    can_match = accumulation_dtype and accumulation_dtype in space.choices["communication_dtype"]
    if can_match and sometimes(draw):
        # A wide accumulator shows only if nothing rounds its sum before it is read.
        communication_dtype, inspect = accumulation_dtype, True
    case = AccumulationCase(
        **vars(steps),
        early_syncs=early_syncs,
        inspect=inspect,
        scheduled=sometimes(draw, 3),
        accumulation_dtype=accumulation_dtype,
        communication_dtype=communication_dtype,
        sum_over_ranks=space.choose(draw, "sum_over_ranks"),
        count_change=change,
    )
    one_forward = space.choose(draw, "several_backwards")
    if one_forward or space.choose(draw, "physical_batches"):
        case = replace(case, shares=pick(draw, _SHARES), one_forward=one_forward)
    if space.world_size > 1 and windows[1:] and space.choose(draw, "uneven_inputs"):
        # A communication hook always divides by all ranks.
        counted = bool(communication_dtype) or not sometimes(draw)
        run_out = RunOut(window=between(draw, 1, len(windows) - 1), counted=counted)
        return replace(case, run_out=run_out, early_syncs=())
    return replace(case, interruptions=draw_interruptions(draw, space, case.places()))


@st.composite
def loader_cases(draw: st.DrawFn, space: Space) -> LoaderCase:
    batch_size = between(draw, 1, 3)
    full_size = batch_size * space.world_size
    batches = between(draw, 1, 7)
    missing = between(draw, 0, full_size - 1) if sometimes(draw) else 0
    count = batches * full_size - missing
    drop_last = count >= full_size and sometimes(draw, 4)
    batches -= drop_last and missing > 0
    # One-hot rows make the gradient spell out each sample's weight. Small integers keep the sum
    # within a batch, which is the loop's own work, exact.
    samples = np.eye(count)
    if sometimes(draw):
        random = np.random.default_rng(between(draw, 0, 2**16 - 1))
        samples = random.integers(-20, 21, (count, between(draw, 1, 5))) / 4
    epochs = pick(draw, (1, 2, 2, 3))
    inner_loop = None
    if space.choose(draw, "inner_loop"):
        after_batch = between(draw, 0, batches - 1)
        inner_loop = InnerLoop(
            after_batch=after_batch, ending="abandoned" if sometimes(draw) else "exhausted"
        )
    abandons = epochs > 1 and batches > 1 and space.choose(draw, "abandoned_epoch")
    case = LoaderCase(
        dtype=space.dtype,
        world_size=space.world_size,
        samples=samples,
        batch_size=batch_size,
        microbatches=between(draw, 1, 5),
        epochs=epochs,
        drop_last=drop_last,
        scheduled=sometimes(draw),
        sync_each_batch=space.choose(draw, "sync_each_batch"),
        sync_at_epoch_end=space.choose(draw, "sync_at_epoch_end"),
        # Without padding, ranks that run out of batches at different times would wait for ever.
        even_batches=missing >= batch_size or space.choose(draw, "even_batches"),
        inner_loop=inner_loop,
        abandon_after=between(draw, 0, batches - 2) if abandons else None,
        options=space.draw_options(draw),
    )
    if space.choose(draw, "count_change"):
        anywhere = space.choose(draw, "count_change_in_epoch")
        starts = [n for n, w in enumerate(case.places()) if n and w and (anywhere or not w[0][1])]
        if starts:
            later = draw_other_count(draw, case.microbatches)
            change = CountChange(window=pick(draw, starts), microbatches=later)
            case = replace(case, count_change=change)
    return replace(case, interruptions=draw_interruptions(draw, space, case.places()))


@st.composite
def token_cases(draw: st.DrawFn, space: Space) -> TokenCase:
    batch_size = between(draw, 1, 2)
    full_size = batch_size * space.world_size
    microbatches = pick(draw, (1, 2, 2, 2, 3, 4))
    # Whole windows are drawn, or nearly every case would end in a short one.
    batches = microbatches * between(draw, 1, 2 if microbatches < 3 else 1)
    if microbatches > 1 and sometimes(draw):
        batches += between(draw, 1, microbatches - 1) - microbatches * sometimes(draw, 4)
    count = batches * full_size - between(draw, 0, full_size - 1)
    length = between(draw, 2, 8)
    vocabulary = max(count, 3)
    random = np.random.default_rng(between(draw, 0, 2**16 - 1))
    tokens = random.integers(0, vocabulary, (count, length))
    tokens[:, 0] = np.arange(count)
    labels = tokens.copy()
    positions = np.arange(length)
    match pick(draw, ("none", "padding", "prompts", "prompts", "scattered")):
        case "padding":
            labels[positions >= random.integers(2, length + 1, (count, 1))] = IGNORED_LABEL
        case "prompts":
            labels[positions < random.integers(1, length, (count, 1))] = IGNORED_LABEL
        case "scattered":
            labels[:, :-1][random.random((count, length - 1)) < 0.5] = IGNORED_LABEL
    if count > 2 and sometimes(draw, 5):
        labels[between(draw, 0, count - 1)] = IGNORED_LABEL
    return TokenCase(
        dtype=space.dtype,
        world_size=space.world_size,
        tokens=tokens,
        labels=labels,
        vocabulary=vocabulary,
        batch_size=batch_size,
        microbatches=microbatches,
        epochs=pick(draw, (1, 1, 2)),
        drop_last=count >= full_size and sometimes(draw, 5),
        scheduled=sometimes(draw),
        average_across_ranks=not sometimes(draw, 4),
        label_smoothing=pick(draw, (0.0, 0.0, 0.0, 0.25)),
        options=space.draw_options(draw),
    )
