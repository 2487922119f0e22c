"""Fine-tunes distilgpt2 on a text file, with stock DDP. It needs `transformers`.

    python examples/finetune_gpt2.py --download      # a lab's hosts have no way to the hub
    switchsum run --topo star:2 -- python examples/finetune_gpt2.py --text README.md

Only the last layer trains, so that a CPU will do.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

import switchsum

CONTEXT = 32


def main() -> None:
    parser = argparse.ArgumentParser(description="Fine-tune distilgpt2 on a text file.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="its name, or a folder")
    parser.add_argument("--text", type=Path, default=Path(__file__))
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--download", action="store_true", help="only fetch the model")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model, local_files_only=not args.download)
    net = AutoModelForCausalLM.from_pretrained(args.model, local_files_only=not args.download)
    if args.download:
        return
    tokens = torch.tensor(tokenizer.encode(args.text.read_text(), verbose=False))
    if len(tokens) < CONTEXT:
        parser.error(f"{args.text} has fewer than {CONTEXT} tokens")
    rows = tokens[: len(tokens) // CONTEXT * CONTEXT].view(-1, CONTEXT)

    dist.init_process_group("switchsum")
    torch.manual_seed(dist.get_rank())
    net.requires_grad_(False).transformer.h[-1].requires_grad_(True)
    optimizer = torch.optim.AdamW(net.transformer.h[-1].parameters(), lr=2e-4, fused=True)
    model = torch.nn.parallel.DistributedDataParallel(net, init_sync=False)  # all loaded the same

    @torch.no_grad()
    def loss_on_text() -> float:
        return float(net.eval()(rows[:8], labels=rows[:8]).loss)

    before = loss_on_text()
    model.train()
    for _ in range(args.steps):
        batch = rows[torch.randint(len(rows), (2,))]
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    if dist.get_rank() == 0:
        print(f"loss {before:.3f} -> {loss_on_text():.3f}, on the {switchsum.stats()['path']} path")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
