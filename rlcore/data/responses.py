"""From an engine's token ids to the response that a reward is given."""

from rlcore.data.tokenize import Codec
from rlcore.types import Completion, Prompt, Response


class ResponseReader:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def read(self, prompt: Prompt, completion: Completion) -> Response:
        stopped = completion.finish_reason == "stop"
        return Response(
            text=self._codec.decode(completion.token_ids[:-1] if stopped else completion.token_ids),
            data_source=prompt.data_source,
            ground_truth=prompt.ground_truth,
            extra_info=prompt.extra_info,
            cut_off=not stopped,
            columns=prompt.columns,
        )
