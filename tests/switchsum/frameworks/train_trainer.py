"""Hugging Face's Trainer: a tiny GPT-2 learns to count."""

import task
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

TOKENS, CONTEXT = 16, 8

set_seed(0)
shape = {"n_positions": CONTEXT, "n_embd": 32, "n_layer": 1, "n_head": 2}
model = GPT2LMHeadModel(GPT2Config(vocab_size=TOKENS, bos_token_id=0, eos_token_id=0, **shape))
rows = (torch.randint(TOKENS, (512, 1)) + torch.arange(CONTEXT)) % TOKENS
examples = [{"input_ids": row, "labels": row} for row in rows]
arguments = TrainingArguments(
    output_dir="output",
    use_cpu=True,
    max_steps=task.STEPS,
    optim="sgd",
    learning_rate=0.2,
    lr_scheduler_type="constant",
    max_grad_norm=0,
    logging_steps=1,
    save_steps=task.STEPS // 2,
    eval_strategy="steps",
    eval_steps=task.STEPS // 3,
    report_to="none",
    disable_tqdm=True,
)
trainer = Trainer(model, arguments, train_dataset=examples, eval_dataset=examples[:64])
trainer.train()
losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
task.finish([*losses, trainer.evaluate()["eval_loss"]], model.parameters())
