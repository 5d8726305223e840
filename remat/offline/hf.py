"""From `hf:name` to a Hugging Face model and a batch, out of its config alone."""

from typing import Any

import torch

from remat.errors import RematError
from remat.files import path_of
from remat.offline.targets import Target
from remat.offline.weightless import Weightless

IMAGE_SIDE = 224  # where the config has none
LABEL_FOR_EACH_ROW = ("ForSequenceClassification", "ForImageClassification")
LABEL_FOR_EACH_TOKEN = (
    "ForCausalLM",
    "LMHeadModel",
    "ForMaskedLM",
    "ForConditionalGeneration",
    "ForTokenClassification",
)


def load_hf(name: str, batch: int, seq: int | None, dtype: torch.dtype | None) -> Target:
    try:
        import transformers
    except ImportError:
        raise RematError("hf: targets need transformers. Install it with: pip install 'remat[hf]'") from None
    path = path_of(name)
    if not path.exists() and (name.endswith(".json") or name.startswith((".", "/", "~"))):
        raise RematError(f"there is no config at {name}.")
    try:
        config = transformers.AutoConfig.from_pretrained(path if path.exists() else name, trust_remote_code=False)
        config.use_cache = False  # a cache of keys and values is for generation
        with Weightless():
            model = _built(transformers, config, dtype or config.dtype or torch.float32)
    except Exception as error:
        raise RematError(f"cannot build hf:{name} from its config: {' '.join(str(error).split())[:400]}") from error
    inputs = _inputs(model, batch, seq)
    length = f", {seq:,} tokens" if seq else ""
    return Target(
        f"hf:{name} ({type(model).__name__} in {str(model.dtype).removeprefix('torch.')}{length})", model, inputs
    )


def _built(transformers: Any, config: Any, dtype: torch.dtype) -> Any:
    """The class that the config names, or else a language model."""
    if config.architectures and hasattr(transformers, config.architectures[0]):
        return getattr(transformers, config.architectures[0])._from_config(config, dtype=dtype).train()
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return auto.from_config(config, dtype=dtype, trust_remote_code=False).train()


def _inputs(model: Any, batch: int, seq: int | None) -> dict[str, torch.Tensor]:
    kind, config, main = type(model).__name__, model.config, model.main_input_name
    if main == "input_ids":
        if seq is None:
            raise RematError(f"{kind} reads tokens. Say how many there are in a row, as in --seq 1024.")
        inputs = {main: torch.empty(batch, seq, dtype=torch.long, device="meta")}
    elif main == "pixel_values":
        if seq is not None:
            raise RematError(f"{kind} reads images, so --seq does not apply to it.")
        side = getattr(config, "image_size", IMAGE_SIDE)
        shape = (batch, getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
        inputs = {main: torch.empty(shape, dtype=model.dtype, device="meta")}
    else:
        raise RematError(
            f"remat cannot make up {main} for {kind}. Write a function that returns the model and a batch."
        )
    if kind.endswith(LABEL_FOR_EACH_ROW):
        inputs["labels"] = torch.empty(batch, dtype=torch.long, device="meta")
    elif kind.endswith(LABEL_FOR_EACH_TOKEN):
        inputs["labels"] = torch.empty_like(inputs[main])
    return inputs
