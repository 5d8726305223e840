"""Builds a Hugging Face model and a batch for `hf:name`, from the model's config alone."""

import hashlib
import inspect
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from remat.api.blocks.structure import structure_of
from remat.errors import RematError
from remat.offline.configs import CONFIG_FILE, read_config
from remat.offline.targets import Target
from remat.offline.weightless import Weightless
from remat.util.files import path_of

QUANTIZED = "The config's own quantization is left out. For weights in 4 bits, pass --quantize nf4."
BY_BLOCKS = "The model is compiled block by block, as by remat.compile. RematCallback also sets --lazy-outputs."
NO_PADDING = "Rows are taken to be neither padded nor packed. With a mask, attention takes more memory and time."
IMAGE_SIDE = 224  # Images have this side if the config gives none.
FRAMES_PER_POSITION = 2  # Whisper's encoder has this stride, and takes only spectrograms that fill its positions.
LABEL_FOR_EACH_ROW = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")
LABEL_FOR_EACH_TOKEN = (
    "ForCausalLM",
    "LMHeadModel",
    "ForMaskedLM",
    "ForConditionalGeneration",
    "ForTokenClassification",
)


@dataclass(frozen=True)
class HfTarget(Target):
    """A Hugging Face model, whose inputs are made up at any sizes."""

    model: Any

    def label(self, batch: int | None, seq: int | None) -> str:
        dtype, length = str(self.model.dtype).removeprefix("torch."), f", {seq:,} tokens" if seq else ""
        return f"{self.name} ({type(self.model).__name__} in {dtype}{length}) at batch {batch}"

    def inputs_for(self, batch: int | None, seq: int | None) -> Any:
        return _inputs(self.model, batch or 1, seq)

    @contextmanager
    def uncompiled(self) -> Iterator[list[str]]:
        """Turn off transformers' looks at the batch's values between blocks, since a made-up batch has none."""
        is_not_packed = patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None)
        with is_not_packed, patch.dict(os.environ, TRANSFORMERS_DISABLE_TORCH_CHECK="1"):
            yield [BY_BLOCKS, *[NO_PADDING] * (self.model.main_input_name == "input_ids")]

    def without_images(self, inputs: Any) -> Any:
        has_both = {"input_ids", "pixel_values"} <= inputs.keys()
        return {name: value for name, value in inputs.items() if name != "pixel_values"} if has_both else None

    @property
    def has_blocks(self) -> bool:
        return len(structure_of(self.model).blocks) > 1

    @property
    def positions(self) -> int | None:
        """Return the longest row that the model's config allows for."""
        return getattr(self.model.config.get_text_config(), "max_position_embeddings", None)

    @property
    def is_rotary(self) -> bool:
        """Return whether positions are rotary. Such a model has no table of them, so it runs on longer rows too."""
        return bool(getattr(self.model.config.get_text_config(), "rope_parameters", None))


def load_hf(name: str, dtype: str | None) -> HfTarget:
    try:
        import transformers
    except ImportError:
        raise RematError("hf: targets need transformers. Install it with: pip install 'remat[hf]'") from None
    path = path_of(name)
    if not path.exists() and (name.endswith(".json") or name.startswith((".", "/", "~"))):
        raise RematError(f"there is no config at {name}.")
    settings = read_config(path) if path.exists() else None
    try:
        config = _config(transformers, name, settings)
        # A cache of keys and values is only for generation.
        config.use_cache = config.get_text_config().use_cache = False
        with Weightless():
            model = _built(transformers, config, getattr(torch, dtype) if dtype else config.dtype or torch.float32)
    except Exception as error:
        raise RematError(f"cannot build hf:{name} from its config: {' '.join(str(error).split())[:400]}") from error
    notes = (QUANTIZED,) if getattr(config, "quantization_config", None) else ()
    return HfTarget(f"hf:{name}", model, None, notes, _identity(model))


def _config(transformers: Any, name: str, settings: dict[str, Any] | None) -> Any:
    """Return the config for a name on the hub, or for settings that were read from a local file.

    The settings go through a temporary file. transformers converts older configs only as it reads them from a file, and
    it reads only plain UTF-8.
    """
    if settings is None:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, CONFIG_FILE).write_text(json.dumps(settings))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = name
    return config


def _identity(model: Any) -> str:
    """Return a digest of all that the model was built from. The cache's own key covers transformers' source."""
    config = model.config.to_json_string(use_diff=False)
    return hashlib.sha256(repr((type(model), model.dtype, config, _kernels(model))).encode()).hexdigest()


def _kernels(model: Any) -> list[object]:
    """Return the implementations that transformers chose, as for attention. It leaves them out of a config's JSON."""
    configs = (module.config for module in model.modules() if hasattr(module, "config"))
    return [sorted(item for item in vars(config).items() if "implementation" in item[0]) for config in configs]


def _built(transformers: Any, config: Any, dtype: torch.dtype) -> Any:
    """Return a model of the class that the config names, or else a language model."""
    if config.architectures and hasattr(transformers, config.architectures[0]):
        return getattr(transformers, config.architectures[0])._from_config(config, dtype=dtype).train()
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return auto.from_config(config, dtype=dtype, trust_remote_code=False).train()


def _inputs(model: Any, batch: int, seq: int | None) -> dict[str, torch.Tensor]:
    kind, config, main = type(model).__name__, model.config, model.main_input_name
    if main == "input_ids":
        inputs = {main: _tokens(kind, batch, seq)}
        if _reads_images_too(model):
            inputs["pixel_values"] = _images(config.vision_config, batch, model.dtype)
    elif main == "pixel_values":
        if seq is not None:
            raise RematError(f"{kind} reads images, so --seq does not apply to it.")
        inputs = {main: _images(config, batch, model.dtype)}
    elif main == "input_features" and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        shape = batch, config.num_mel_bins, FRAMES_PER_POSITION * config.max_source_positions
        inputs = {main: torch.empty(shape, dtype=model.dtype, device="meta")}
    else:
        raise RematError(
            f"remat cannot make up {main} for {kind}. Write a function that returns the model and a batch."
        )
    if kind.endswith(LABEL_FOR_EACH_ROW):
        inputs["labels"] = torch.empty(batch, dtype=torch.long, device="meta")
    elif kind.endswith(LABEL_FOR_EACH_TOKEN):
        inputs["labels"] = _tokens(kind, batch, seq)
    return inputs


def _reads_images_too(model: Any) -> bool:
    has_tower = getattr(model.config, "vision_config", None) is not None
    return has_tower and "pixel_values" in inspect.signature(model.forward).parameters


def _tokens(kind: str, batch: int, seq: int | None) -> torch.Tensor:
    if seq is None:
        raise RematError(f"{kind} reads tokens. Say how many there are in a row, as in --seq 1024.")
    return torch.empty(batch, seq, dtype=torch.long, device="meta")


def _images(config: Any, batch: int, dtype: torch.dtype) -> torch.Tensor:
    side = getattr(config, "image_size", IMAGE_SIDE)
    shape = (batch, getattr(config, "num_channels", 3), *((side, side) if isinstance(side, int) else side))
    return torch.empty(shape, dtype=dtype, device="meta")
