"""From `hf:name` to a Hugging Face model and a batch, out of its config alone."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from remat.errors import RematError
from remat.offline.targets import Target
from remat.offline.weightless import Weightless
from remat.util.files import path_of

QUANTIZED = "The config's own quantization is left out. For weights in 4 bits, pass --quantize nf4."
IMAGE_SIDE = 224  # where the config has none
LABEL_FOR_EACH_ROW = ("ForSequenceClassification", "ForImageClassification")
LABEL_FOR_EACH_TOKEN = (
    "ForCausalLM",
    "LMHeadModel",
    "ForMaskedLM",
    "ForConditionalGeneration",
    "ForTokenClassification",
)


@dataclass(frozen=True)
class HfTarget(Target):
    """Its inputs are made up, at any sizes."""

    model: Any

    def label(self, batch: int | None, seq: int | None) -> str:
        dtype, length = str(self.model.dtype).removeprefix("torch."), f", {seq:,} tokens" if seq else ""
        return f"{self.name} ({type(self.model).__name__} in {dtype}{length}) at batch {batch}"

    def inputs_for(self, batch: int | None, seq: int | None) -> Any:
        return _inputs(self.model, batch or 1, seq)

    @property
    def positions(self) -> int | None:
        """The longest row that its config allows for."""
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    @property
    def is_rotary(self) -> bool:
        """If so, it has no table of positions, and runs on longer rows too."""
        return bool(getattr(self.model.config.get_text_config(), "rope_parameters", None))


def load_hf(name: str, dtype: str | None) -> HfTarget:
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
            model = _built(transformers, config, getattr(torch, dtype) if dtype else config.dtype or torch.float32)
    except Exception as error:
        raise RematError(f"cannot build hf:{name} from its config: {' '.join(str(error).split())[:400]}") from error
    notes = (QUANTIZED,) if getattr(config, "quantization_config", None) else ()
    return HfTarget(f"hf:{name}", model, None, notes, _identity(transformers, model))


def _identity(transformers: Any, model: Any) -> str:
    """A checkout of transformers can be edited while its version stays the same."""
    files = sorted(Path(transformers.__file__).parent.rglob("*.py"))
    edits = [(str(file), status.st_size, status.st_mtime_ns) for file in files for status in [file.stat()]]
    config = model.config.to_json_string(use_diff=False)
    return hashlib.sha256(repr((type(model), model.dtype, config, _kernels(model), edits)).encode()).hexdigest()


def _kernels(model: Any) -> list[object]:
    """transformers leaves its choices of these out of a config's JSON."""
    configs = (module.config for module in model.modules() if hasattr(module, "config"))
    return [sorted(item for item in vars(config).items() if "implementation" in item[0]) for config in configs]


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
