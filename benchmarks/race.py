"""One training step (y = W x, then dθ and dx) for structmat and its peers, checked and then timed."""

import argparse
import math
import warnings

import torch

from . import timing, workloads
from .peers import PEERS, Entries


class Reference:
    """y, dθ and dx in float64, on the device, and in a few passes over the terms.

    Of y and dx it has one random mix of the lanes, which an error in any lane changes. Of a large dθ it has a
    sample of the parameters.
    """

    def __init__(self, work, entries, theta, x, g):
        self.work, theta = work, theta.detach().double().reshape(-1, theta.shape[-1])
        self.matrices, (rows, cols, params) = len(theta), (entries.rows, entries.cols, entries.params)
        lanes = self.by_lane(x).shape[1]
        self.mix, values = theta.new_empty(lanes).normal_(), theta[:, params]

        def product(data, targets, sources, size):
            return theta.new_zeros(len(theta), size).index_add_(
                1, targets, values * self.mixed(data)[:, sources]
            )

        self.y, self.dx = product(x, rows, cols, entries.shape[0]), product(g, cols, rows, entries.shape[1])
        self.stride = 1 + len(rows) * lanes * len(theta) // 10**7
        picked = params % self.stride == 0
        dots = (self.by_lane(g)[..., rows[picked]].double() * self.by_lane(x)[..., cols[picked]]).sum(1)
        self.dtheta = torch.zeros_like(theta).index_add_(1, params[picked], dots)[:, :: self.stride].clone()

    def by_lane(self, data):
        data = data.detach()
        return data.reshape(self.matrices, -1, data.shape[-1]) if self.work.nodes_last else data.T[None]

    def mixed(self, data):
        return self.mix @ self.by_lane(data).double()

    def error(self, y, dtheta=None, dx=None):
        """The largest relative error of a step's results."""
        pairs = [(self.mixed(y), self.y)]
        if dtheta is not None:
            pairs.append((dtheta.reshape(self.matrices, -1)[:, :: self.stride], self.dtheta))
        if dx is not None:
            pairs.append((self.mixed(dx), self.dx))
        return relative_error(*zip(*pairs, strict=True))


def relative_error(results, references):
    """The largest among pairs of tensors, or NaN."""
    pairs = [(a.detach().to(b.device).double(), b.double()) for a, b in zip(results, references, strict=True)]
    return torch.stack([((a - b).norm() / b.norm()).cpu() for a, b in pairs]).max().item()


def step_of(f, theta, x, g, backward=True):
    """A step of `f(theta, x)` that returns y, dθ and dx. dθ is `None` if `f` trains a weight of its own."""
    weight = f.own_weight(theta.detach()) if hasattr(f, "own_weight") else theta
    inputs = weight.requires_grad_(backward), x.requires_grad_(backward)

    def step():
        y = f(*inputs)
        if not backward:
            return (y,)
        dweight, dx = torch.autograd.grad(y, inputs, g)
        return y.detach(), dweight if weight is theta else None, dx

    return step


def checked_steps(work, peers, device="cpu", dtype=torch.float32, backward=True):
    """A step for each contender that has given the right answer. A peer that fails is named and left out."""
    tensors, entries = work.tensors(device, dtype), Entries(work.pattern, device)
    reference = Reference(work, entries, *tensors)

    def checked(f):
        step = step_of(f, *tensors, backward)
        if not (error := reference.error(*step())) <= 1e-4:
            raise ArithmeticError(f"a wrong result, with a relative error of {error:.1e}")
        return step

    steps = {"structmat": checked(work.ours)}
    for name in peers:
        try:
            if f := PEERS[name](work, entries):
                steps[name] = checked(f)
        except ModuleNotFoundError:
            continue
        except Exception as error:  # whatever another library raises
            print(f"{name} is left out: {type(error).__name__}: {error}")
    return steps


def least_bytes(work, dtype=torch.float32):
    """What moving θ, x, y and their gradients as often as a step must comes to."""
    theta, x, y = (tensor.nbytes for tensor in work.tensors("meta", dtype))
    return 3 * theta + 3 * x + 2 * y


def floors(work, bandwidth, speed):
    """The time to move a step's bytes, and to do its multiply-adds."""
    lanes = math.prod(work.x_shape) / work.pattern.shape[1]
    return least_bytes(work) / bandwidth, 6 * work.pattern.nnz * lanes / speed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(workloads.CPU)}; by default all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=12, help="timing budget for each workload")
    parser.add_argument("--no-compile", action="store_true", help="leave out the peers that need a compiler")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse")
    table = workloads.GPU if torch.device(args.device).type == "cuda" else workloads.CPU
    peers = [name for name in PEERS if not (args.no_compile and name.startswith("compiled"))]
    bandwidth, speed = timing.machine_limits(args.device)
    print(
        f"{timing.describe(args.device)}; copy {bandwidth / 1e9:.0f} GB/s, matmul {speed / 1e9:.0f} Gflop/s"
    )
    for name in args.names or table:
        torch.manual_seed(0)
        torch.compiler.reset()
        work = table[name]()
        steps = checked_steps(work, peers, args.device)
        times = timing.medians(steps, args.seconds, args.device)
        print(f"\n{name}")
        for contender in sorted(times, key=times.get):
            peak = timing.peak_bytes(steps[contender], args.device)
            ratio = times[contender] / times["structmat"]
            print(
                f"  {contender:22}{times[contender] * 1e3:10.2f} ms{ratio:8.2f}x{peak / 1e6:8.0f} MB at peak"
            )
        ours = times.pop("structmat")
        memory, arithmetic = floors(work, bandwidth, speed)
        print(f"  {min(times.values()) / ours:.2f}x the fastest peer ({min(times, key=times.get)})")
        print(f"  {memory / ours:.0%} of copy bandwidth, {arithmetic / ours:.0%} of matmul speed", flush=True)


if __name__ == "__main__":
    main()
