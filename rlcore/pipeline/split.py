"""How a pipelined run divides its workers between the trainer and the engines."""

from dataclasses import dataclass

from rlcore.errors import UserError
from rlcore.settings.schema import Settings


@dataclass(frozen=True)
class Split:
    trainer_nodes: int
    trainers_per_node: int
    engines: int
    span: int  # workers an engine

    @property
    def training(self) -> int:
        return self.trainer_nodes * self.trainers_per_node

    @property
    def generating(self) -> int:
        return self.engines * self.span


def possible_splits(settings: Settings, nodes: int, per_node: int) -> dict[int, Split]:
    """By the workers that generate. The trainer has as many on each of its nodes, and an engine stays on one."""
    rollout, splits = settings.actor_rollout_ref.rollout, {}
    span = 1 if rollout.name == "native" else min(rollout.tensor_model_parallel_size, per_node)
    for trainer_nodes in range(nodes, 0, -1):  # of two ways, that with fewer nodes stays
        for trainers in range(1, per_node + 1):
            left = [per_node - trainers] * trainer_nodes + [per_node] * (nodes - trainer_nodes)
            if (generating := sum(left)) and not any(workers % span for workers in left):
                splits[generating] = Split(trainer_nodes, trainers, generating // span, span)
    return splits


def choose_split(settings: Settings, nodes: int, per_node: int) -> Split:
    splits, asked, workers = (
        possible_splits(settings, nodes, per_node),
        settings.pipeline.rollout_gpus,
        nodes * per_node,
    )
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
            f"pipeline.rollout_gpus is {asked}, of {workers} workers. Some must be left to train, as many on each of "
            f"their nodes, and the others must make whole engines.\nUse {' or '.join(map(str, sorted(splits)))}."
        )
    return splits[asked]
