"""What a pruned model costs once it is shipped: memory, ONNX, conversion of many layers, and writing text.

    python -m benchmarks.serving [memory onnx layers] [--sparsity 0.5 0.9]
    python -m benchmarks.serving text --model openai-community/gpt2

Memory is resident memory, and needs Linux with glibc. `onnx` needs onnxscript and onnxruntime, and `text` needs
transformers 5.27 or later. Without --model its weights are random, and nothing is downloaded.
"""

import argparse
import copy
import ctypes
import functools
import gc
import warnings

import torch
from torch.nn.utils import prune

import structmat as sm

from .timing import describe, medians, resident, seconds


def with_memory(make):
    """What `make` returns, and the bytes that it takes."""

    def settled():
        gc.collect()
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        return resident()

    before = settled()
    made = make()
    return made, settled() - before


def pruned_layer(shape, sparsity):
    layer = torch.nn.Linear(shape[1], shape[0])
    layer.weight.data *= torch.rand(shape) >= sparsity
    return layer.eval()


def memory(args):
    """Bytes per kept weight, θ included, after products of several batch sizes. Training adds θ's gradient."""

    def used(sparsity, trains, count):
        layers = sm.nn.sparsify(torch.nn.ModuleList(pruned_layer(args.shape, sparsity) for _ in range(count)))
        for layer in layers:
            for batch in (128, 1, 7, 32, 512):
                y = layer.requires_grad_(trains)(torch.randn(batch, args.shape[1], requires_grad=trains))
                if trains:
                    y.sum().backward()
        return layers

    for sparsity in args.sparsity or (0.5, 0.7, 0.9, 0.99):
        figures = []
        for trains in (False, True):
            used(sparsity, trains, 2)  # kernels are loaded, and BLAS takes its buffers
            layers, size = with_memory(functools.partial(used, sparsity, trains, 8))
            figures.append(size / sum(layer.theta.numel() for layer in layers))
            del layers
        yield f"{sparsity:.0%}: {figures[0]:.1f} bytes per weight to serve (target: 8), {figures[1]:.1f} to train"


def onnx(args):
    import onnxruntime

    def exported(model):
        example = (torch.ones(2, args.shape[1]),)
        program = torch.onnx.export(model, example, dynamic_shapes=[{0: "batch"}], verbose=False)
        file, options = program.model_proto.SerializeToString(), onnxruntime.SessionOptions()
        options.add_session_config_entry("session.force_spinning_stop", "1")  # two sessions share the cores
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(file, options)
        return len(file), lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]

    for sparsity in args.sparsity or (0.5, 0.9, 0.99):
        dense = torch.nn.Sequential(pruned_layer(args.shape, sparsity)).eval()
        (ours, run), (theirs, run_dense) = map(exported, (sm.nn.sparsify(copy.deepcopy(dense)), dense))
        figures = []
        for batch in (1, 128):
            x = torch.randn(batch, args.shape[1]).numpy()
            torch.testing.assert_close(run(x), run_dense(x), rtol=0, atol=1e-4)
            steps = {"structmat": functools.partial(run, x), "dense": functools.partial(run_dense, x)}
            a, b = medians(steps, args.seconds).values()
            figures.append(f"{a / b:.2f} at batch {batch}")
        yield f"{sparsity:.0%}: of dense's time {' and '.join(figures)} (target: 1.2); of its file {ours / theirs:.2f}"


def layers(args):
    def per_layer(count):
        model, other = (torch.nn.ModuleList(torch.nn.Linear(16, 16) for _ in range(count)) for _ in range(2))
        times = {"sparsify": seconds(lambda: sm.nn.sparsify(model, 0.5))}
        state = model.state_dict()
        times["load"] = seconds(lambda: sm.nn.load(other, state))
        times["densify"] = seconds(lambda: sm.nn.densify(model))
        return ", ".join(f"{name} {1e3 * time / count:.2f} ms" for name, time in times.items())

    per_layer(10)
    for count in (500, 4000):
        yield f"{count:,} layers, each: {per_layer(count)}"


def text(args):
    """Greedy decoding of 16 tokens after a prompt of 32. The head is tied to the embedding, and stays dense."""
    from transformers import AutoModelForCausalLM, LlamaConfig
    from transformers.pytorch_utils import Conv1D

    def is_pruned(name, module):
        return isinstance(module, torch.nn.Linear | Conv1D) and name != "lm_head"

    def build():
        if args.model is not None:  # a copy does not lie in the mapped file
            return copy.deepcopy(AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32))
        torch.manual_seed(0)
        sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2, "vocab_size": 1000}
        return AutoModelForCausalLM.from_config(LlamaConfig(**sizes)).eval()

    prompt, count = torch.randint(1000, (1, 32)), 16

    def write(model, start):
        """`start` is the model's output for the prompt. Its cache is left as it was."""
        out = start
        for _ in range(count):
            out = model(out.logits[:, -1:].argmax(-1), cache=out.cache)
        out.cache.crop(-count)

    def served(sparsity):
        model = build() if sparsity is None else sm.nn.sparsify(build(), sparsity, include=is_pruned)
        write(model, model(prompt))
        return model

    with torch.no_grad():
        served(None)  # what the libraries load on first use is not counted
        for sparsity in (0.5, 0.9):
            layer = sm.nn.Linear.from_dense(pruned_layer((512, 512), sparsity))
            layer(torch.ones(32, 512)), layer(torch.ones(512))
        dense, size = with_memory(functools.partial(served, None))
        for sparsity in args.sparsity or (0.5, 0.9):
            masked = copy.deepcopy(dense)
            for name, module in masked.named_modules():
                if is_pruned(name, module):
                    prune.remove(prune.l1_unstructured(module, "weight", sparsity), "weight")
            want = masked(prompt).logits
            del masked, module
            model, own_size = with_memory(functools.partial(served, sparsity))
            start = model(prompt[:, :-1])
            last = model(prompt[:, -1:], cache=start.cache)
            error = (torch.cat([start.logits, last.logits], 1) - want).abs().max() / want.abs().max()
            if not error <= 1e-4:
                raise SystemExit(f"The logits differ from those of torch's pruning by {error:.1e}.")
            steps = {
                name: functools.partial(write, m, m(prompt))
                for name, m in (("structmat", model), ("dense", dense))
            }
            ours, theirs = medians(steps, args.seconds).values()
            yield (
                f"{sparsity:.0%}: {own_size / 1e6:.0f} MB against {size / 1e6:.0f} MB dense; {count / ours:.1f} "
                f"tokens per second against {count / theirs:.1f}; logits within {error:.0e} of the largest"
            )
            del model, steps


WORKLOADS = {"memory": memory, "onnx": onnx, "layers": layers, "text": text}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}; by default all")
    parser.add_argument("--sparsity", type=float, nargs="+")
    parser.add_argument("--shape", type=int, nargs=2, default=(2048, 2048), help="a layer's rows and columns")
    parser.add_argument("--model", help="a name on the hub, or a folder")
    parser.add_argument("--seconds", type=float, default=2, help="timing budget for each figure")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {list(WORKLOADS)}")
    warnings.simplefilter("ignore", FutureWarning)
    torch.manual_seed(0)
    print(describe())
    for name in args.workloads or WORKLOADS:
        for line in WORKLOADS[name](args):
            print(f"{name:8}{line}", flush=True)


if __name__ == "__main__":
    main()
