"""These jobs for TRL's trainers train a small Llama with adapters and random text."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers


@dataclass(frozen=True)
class Size:
    """TRL's head takes 512 MiB from 4,096 tokens on, whatever the vocabulary. At this size the layers take more."""

    layers: int = 4
    width: int = 128
    vocabulary: int = 128
    rows: int = 256  # The model takes this many at once.
    tokens: int = 256  # Each row has this many.


SMALL = Size(layers=1, width=32, rows=2, tokens=32)


def llama(size: Size, quantized: bool = False, device: str = "cpu") -> transformers.PreTrainedModel:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        num_hidden_layers=size.layers,
        hidden_size=size.width,
        intermediate_size=3 * size.width,
        num_attention_heads=4,
        vocab_size=size.vocabulary,
        pad_token_id=0,
        bos_token_id=None,
        eos_token_id=1,
    )
    model = transformers.LlamaForCausalLM(config)
    if not quantized:
        return model
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    with tempfile.TemporaryDirectory() as folder:  # transformers quantizes a model only as it loads it.
        model.save_pretrained(folder)
        return transformers.LlamaForCausalLM.from_pretrained(folder, quantization_config=nf4, device_map=device)


def tokenizer(size: Size) -> transformers.PreTrainedTokenizerFast:
    """The token with the number 7 is written "w7"."""
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(size.vocabulary)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    end = transformers.AddedToken("w1", single_word=True)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token=transformers.AddedToken("w0", single_word=True), eos_token=end
    )


def _texts(size: Size, tokens: int, count: int, seed: int) -> list[str]:
    rows = torch.randint(2, size.vocabulary, (count, tokens), generator=torch.Generator().manual_seed(seed))
    return ["".join(f" w{number}" for number in row) + " " for row in rows.tolist()]


def _even_tokens(completion_ids: Sequence[Sequence[int]], **_: Any) -> list[float]:
    return [sum(token % 2 == 0 for token in row) / len(row) for row in completion_ids]


def trainer_for(
    job: str, size: Size, output: str, callbacks: Sequence[Any] = (), lora: bool = True, **changes: Any
) -> Any:
    """`job` is "sft", "qlora", "dpo" or "grpo". `changes` are to its configuration, whose checkpointing is on."""
    count, half, extras = 4 * size.rows, size.tokens // 2, {}
    settings = {"per_device_train_batch_size": size.rows, "learning_rate": 1e-3}
    if job == "dpo":
        make, configure = trl.DPOTrainer, trl.DPOConfig
        lengths = {"prompt": half, "chosen": half - 1, "rejected": half - 1}
        columns = {name: _texts(size, lengths[name], count, seed) for seed, name in enumerate(lengths)}
        settings["per_device_train_batch_size"] = size.rows // 2
    elif job == "grpo":
        make, configure, extras = trl.GRPOTrainer, trl.GRPOConfig, {"reward_funcs": _even_tokens}
        completion = size.tokens // 16
        columns = {"prompt": _texts(size, size.tokens - completion, count, 0)}
        settings |= {"num_generations": 2, "max_completion_length": completion, "beta": 0.04}
    else:
        make, configure, columns = trl.SFTTrainer, trl.SFTConfig, {"text": _texts(size, size.tokens - 1, count, 0)}
    settings |= {"per_device_eval_batch_size": settings["per_device_train_batch_size"], "logging_steps": 1}
    settings |= {"bf16": False, "use_cpu": True, "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    arguments, data = configure(output, **settings | changes), Dataset.from_dict(columns)
    return make(
        model=llama(size, job == "qlora", "cpu" if arguments.use_cpu else "cuda"),
        args=arguments,
        train_dataset=data,
        eval_dataset=data.select(range(size.rows)),
        processing_class=tokenizer(size),
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if lora else None,
        callbacks=list(callbacks),
        **extras,
    )
