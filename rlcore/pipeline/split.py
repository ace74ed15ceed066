"""How a pipelined run divides its workers between the trainer and the engines."""

from dataclasses import dataclass

from rlcore.errors import UserError
from rlcore.settings.schema import Settings


@dataclass(frozen=True)
class Split:
    """A division of the workers between training and generation."""

    trainer_nodes: int
    trainers_per_node: int
    engines: int
    span: int  # workers per engine

    @property
    def training(self) -> int:
        return self.trainer_nodes * self.trainers_per_node

    @property
    def generating(self) -> int:
        return self.engines * self.span


def possible_splits(settings: Settings, nodes: int, per_node: int) -> dict[int, Split]:
    """Returns every valid split, keyed by its number of generating workers.

    The trainer must have the same number of workers on each of its nodes, and an engine must stay on one node.
    """
    rollout = settings.actor_rollout_ref.rollout
    splits = {}
    span = 1 if rollout.name == "native" else min(rollout.tensor_model_parallel_size, per_node)
    for trainer_nodes in range(nodes, 0, -1):  # for the same key, the split with fewer trainer nodes wins
        for trainers in range(1, per_node + 1):
            remaining = [per_node - trainers] * trainer_nodes + [per_node] * (nodes - trainer_nodes)
            generating = sum(remaining)
            if generating and not any(workers % span for workers in remaining):
                splits[generating] = Split(trainer_nodes, trainers, generating // span, span)
    return splits


def choose_split(settings: Settings, nodes: int, per_node: int) -> Split:
    """Returns the split that `pipeline.rollout_gpus` asks for, or by default the one closest to half and half."""
    splits = possible_splits(settings, nodes, per_node)
    asked = settings.pipeline.rollout_gpus
    workers = nodes * per_node
    if not splits:
        raise UserError(
            f"actor_rollout_ref.hybrid_engine=false needs workers to generate and to train, and has {workers}.\n"
            "Raise trainer.n_gpus_per_node, or lower tensor_model_parallel_size. On shared devices, "
            "pipeline.partial_rollouts=true with the hybrid engine avoids the wait for long answers too."
        )
    if asked is None:
        return splits[min(splits, key=lambda generating: (abs(2 * generating - workers), -generating))]
    if asked not in splits:
        raise UserError(
            f"pipeline.rollout_gpus is {asked}, of {workers} workers. Some must be left to train, equally many on "
            "each trainer node, and the rest must divide evenly into engines.\n"
            f"Use {' or '.join(map(str, sorted(splits)))}."
        )
    return splits[asked]
