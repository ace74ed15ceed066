"""Plans a hybrid model's prefill, which starts from a snapshot of the recurrent state and leaves further ones."""

from workers.rollout.native.scheduling.sequence import Sequence
from workers.rollout.native.scheduling.states import StatePool
from workers.rollout.native.scheduling.step import Admission


def prefill_from_snapshot(
    admission: Admission, states: StatePool, sequence: Sequence, cached: int, shared_lengths: set[int], pass_size: int
) -> list[int]:
    """Gives `sequence` a state, and prefills it from the snapshot after `cached` tokens up to its last token.

    `shared_lengths` are those of the prefixes that other requests have too. It leaves a snapshot after each, so a group
    prefills its prompt once. Returns the slots that it holds, which the caller releases when the batch is admitted.
    """
    content_ids = sequence.content_ids[:-1]
    _, start = states.find(content_ids[:cached])
    held = states.hold(start)
    sequence.state = states.take()
    for end in sorted(shared_lengths):
        is_worth_it = end - cached >= admission.page_size or cached < end == len(content_ids)
        if is_worth_it and states.free:
            snapshot = states.take()
            held.append(snapshot)
            states.remember(content_ids[:end], snapshot)
            admission.add_prefill(sequence, cached, end, pass_size, (start, snapshot))
            cached = end
            start = snapshot
    if cached < len(content_ids):
        admission.add_prefill(sequence, cached, len(content_ids), pass_size, (start, sequence.state))
    elif start != sequence.state:
        admission.state_copies.append((start, sequence.state))
    return held
