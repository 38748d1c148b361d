"""Prune DistilBERT to 90%, train it for a few steps, save it, and restore it in a model that knows no masks.

The same is done with torch.nn.utils.prune, for the step time and the file size. This example needs the
`transformers` package. With --quick it downloads nothing, and uses a tiny model with random weights.
"""

import argparse
import copy
import statistics
import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from safetensors.torch import load_file, save_file
from torch.nn.utils import prune
from tqdm import trange
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DistilBertConfig

import structmat as sm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--model", default="distilbert/distilbert-base-uncased", help="a name on the hub, or a folder"
)
parser.add_argument("--sparsity", type=float, default=0.9)
parser.add_argument("--device", default="cpu")
parser.add_argument("--quick", action="store_true")
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)
torch.manual_seed(0)

REVIEWS = {
    "A warm, funny film that I would gladly watch again.": 1,
    "Two hours of my life that I will never get back.": 0,
    "The cast is wonderful and the ending is earned.": 1,
    "The plot makes no sense and the jokes fall flat.": 0,
    "Beautifully shot, and moving from start to finish.": 1,
    "So dull that I left before the second half.": 0,
    "One of the best things that I have seen this year.": 1,
    "Wooden acting, a lazy script and far too long.": 0,
}
if args.quick:
    config = DistilBertConfig(
        vocab_size=200, max_position_embeddings=16, dim=64, hidden_dim=256, n_layers=2, n_heads=2
    )
    model = AutoModelForSequenceClassification.from_config(config)
    batch = {"input_ids": torch.randint(200, (len(REVIEWS), 16))}
else:
    model = AutoModelForSequenceClassification.from_pretrained(args.model)
    batch = AutoTokenizer.from_pretrained(args.model)(list(REVIEWS), padding=True, return_tensors="pt")
batch = {name: batch[name].to(args.device) for name in ("input_ids", "attention_mask") if name in batch}
batch["labels"] = torch.tensor(list(REVIEWS.values()), device=args.device)
model.to(args.device)
names = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
dense_bytes = sum(model.get_submodule(name).weight.nbytes for name in names)

masked = copy.deepcopy(model)
for name in names:
    prune.l1_unstructured(masked.get_submodule(name), "weight", args.sparsity)
sm.nn.sparsify(model, args.sparsity, include=lambda name, _: name in names)


def train_and_save(label, model):
    """The median step in ms, the file and the Linear layers in it in MB, and each step's loss."""
    torch.manual_seed(0)  # the same dropout for both
    optimiser, times, losses = torch.optim.AdamW(model.train().parameters(), 2e-4), [], []
    for _ in trange(4 if args.quick else 8, desc=label):
        start = time.perf_counter()
        optimiser.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimiser.step()
        losses.append(loss.item())  # this waits for a GPU
        times.append(time.perf_counter() - start)
    state, path = model.state_dict(), args.out / f"{label}.safetensors"
    save_file(state, path)
    linear = sum(value.nbytes for key, value in state.items() if key.rpartition(".")[0] in names)
    return 1e3 * statistics.median(times[1:]), path.stat().st_size / 1e6, linear / 1e6, losses


results = {
    label: train_and_save(label, each)
    for label, each in (("torch.nn.utils.prune", masked), ("structmat", model))
}
(args.out / "torch.nn.utils.prune.safetensors").unlink()

fresh = AutoModelForSequenceClassification.from_config(model.config).to(args.device)
sm.nn.load(fresh, load_file(args.out / "structmat.safetensors"))
with torch.no_grad():
    difference = (fresh.eval()(**batch).logits - model.eval()(**batch).logits).abs().max()

print(
    f"{len(names)} Linear layers at {args.sparsity:.0%} sparsity; dense, their weights take {dense_bytes / 1e6:.1f} MB"
)
print(f"  {'':22}{'step':>11}{'file':>11}{'its Linears':>13}{'last loss':>11}")
for label, (step, size, linear, losses) in results.items():
    print(f"  {label:22}{step:8.1f} ms{size:8.2f} MB{linear:10.2f} MB{losses[-1]:11.4f}")
print(f"largest difference of a logit after reloading: {difference:g}")

figure, axes = plt.subplots(1, 3, figsize=(12, 3.5), layout="constrained")
for column, title in enumerate(("training step (ms)", "checkpoint (MB)")):
    bars = axes[column].bar(list(results), [row[column] for row in results.values()], color=["C0", "C1"])
    axes[column].bar_label(bars, fmt="%.3g")
    axes[column].set_title(title)
for (label, row), style in zip(results.items(), ("-", "--"), strict=True):
    axes[2].plot(row[3], style, label=label)
axes[2].set(title="training loss", xlabel="step")
axes[2].legend()
figure.savefig(args.out / "prune_bert.png", dpi=100)
print(f"saved {args.out / 'structmat.safetensors'} and {args.out / 'prune_bert.png'}")
