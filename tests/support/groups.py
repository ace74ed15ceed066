"""The worker groups that a test session shares."""


class SharedGroups:
    """Starts each group on first use, and keeps it for later tests.

    A group on CUDA reserves its GPUs, so a new one may have to wait for ever. The least recently used ones are closed
    to make room for it.
    """

    def __init__(self, start, gpus):
        self._start = start
        self._gpus = gpus
        self._groups = {}  # by workers, kind and number, with the most recently used last

    def get(self, workers, kind="cpu", number=0):
        key = (workers, kind, number)
        group = self._groups.pop(key, None)
        if group is None:
            if kind == "cuda":
                self._free_gpus(workers)
            group = self._start(workers, kind)
        self._groups[key] = group
        return group

    def close(self):
        for group in self._groups.values():
            group.close()

    def _free_gpus(self, wanted):
        on_gpus = [key for key in self._groups if key[1] == "cuda"]
        while on_gpus and sum(workers for workers, _, _ in on_gpus) + wanted > self._gpus:
            self._groups.pop(on_gpus.pop(0)).close()
