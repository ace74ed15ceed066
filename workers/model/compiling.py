"""Compiles a model's layers, and keeps the compiled code between launches."""

import atexit
import logging
import os
import shutil
import tempfile
from pathlib import Path

import torch
import torch.fx.experimental._config as shape_config
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from transformers import PreTrainedModel

from rlcore.coded_warning import CodedWarning
from rlcore.errors import first_line
from rlcore.paths import absolute
from workers.model.loading import decoder_layers

logger = logging.getLogger(__name__)

_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
_SMALLEST_STEP = 128
_LARGEST_STEP = 1024  # the planned token budgets are multiples of this, so padding never exceeds one


def compile_layers(model: PreTrainedModel) -> None:
    """Compiles each layer as one graph, for any token count. Layers of one class share the compiled code."""
    keep_compiled_code()
    # The actor, the reference and the engine all compile the same functions, each in a few variants.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    # Otherwise a first pass with as many tokens as a head has dimensions would be compiled for that count alone.
    shape_config.use_duck_shape = False
    for layer in decoder_layers(model):
        layer.forward = torch.compile(layer.forward, dynamic=True)


def padded_token_count(tokens: int) -> int:
    """Rounds up to one of eight sizes between powers of two, in steps of 128 to 1,024.

    With few sizes, the allocator reuses its blocks and the matmuls their plans. torch would also compile a pass of one
    token separately.
    """
    step = min(max(2 ** (tokens - 1).bit_length() // 16, _SMALLEST_STEP), _LARGEST_STEP)
    return -(-tokens // step) * step


def keep_compiled_code() -> None:
    """Moves torch's cache of compiled code to the user's cache folder, unless the user has chosen a place for it.

    torch's default is in the temporary folder, which a restart clears, and where another user could put code first.
    """
    chosen = os.environ.get(_CACHE_VARIABLE)
    # Importing torch's compiler sets the variable to its default, perhaps in a parent with another temporary folder.
    if chosen and Path(chosen).name != Path(default_cache_dir()).name:
        return
    folder = absolute(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "rlcore/compiled"
    try:
        _make_private(folder)
    except OSError as error:
        logger.warning(
            CodedWarning(
                "compile_cache_unusable",
                f"compiled code cannot be kept in {folder} ({first_line(error)}), so the next launch will compile "
                f"again. Set {_CACHE_VARIABLE} to a folder of your own.",
            )
        )
        folder = Path(tempfile.mkdtemp(prefix="rlcore-compiled-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    os.environ[_CACHE_VARIABLE] = str(folder)


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.stat().st_uid != os.getuid():
        raise PermissionError("it belongs to another user")
    folder.chmod(0o700)
