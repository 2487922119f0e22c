"""Hugging Face's Trainer teaches a tiny GPT-2 a text. It needs `transformers` and `accelerate`.

    SWITCHSUM_ENABLE=1 switchsum run --topo star:2 -- python examples/trainer.py

Without the variable, the same script runs on Gloo.
"""

import math
import tempfile
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

TOKENS, CONTEXT, STEPS = 256, 32, 60


def tiny_gpt2() -> GPT2LMHeadModel:
    set_seed(0)
    sizes = {"vocab_size": TOKENS, "n_positions": CONTEXT, "n_embd": 64, "n_layer": 2, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def train(model: GPT2LMHeadModel) -> float | None:
    """Return the final loss, on the first rank only."""
    tokens = torch.tensor(list(Path(__file__).read_bytes()))  # a token for each byte of this file
    rows = [{"input_ids": row, "labels": row} for row in tokens.unfold(0, CONTEXT, 1)]
    with tempfile.TemporaryDirectory() as output:
        arguments = TrainingArguments(
            output,
            use_cpu=True,
            max_steps=STEPS,
            learning_rate=5e-3,
            ddp_find_unused_parameters=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[::CONTEXT])
        trainer.train()
        loss = trainer.evaluate()["eval_loss"]
    return loss if trainer.is_world_process_zero() else None


if __name__ == "__main__" and (loss := train(tiny_gpt2())) is not None:
    print(f"loss {loss:.3f}, where guessing has {math.log(TOKENS):.3f}")
