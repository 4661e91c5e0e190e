"""Whole training steps of convolutional networks, beside a tuned plain loop and torch.compile. Linux only.

Each contender has a process of its own, with channels last, a fused optimizer and the same allocator settings.
They take turns, a step each. Run nothing else meanwhile. Together they need up to 21 GB at the default batch.
"""

import argparse
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from oxteam.team.system import malloc

NETWORKS = ["resnet18:224", "vgg16:112", "resnet50:224", "inception_v3:299", "efficientnet_b0:224"]
CONTENDERS = ["oxteam", "plain", "compile"]
WARM_UP = 2  # steps: the second still touches new memory


def build(name):
    if "/" in name:
        import transformers

        return transformers.AutoModelForImageClassification.from_pretrained(name, num_labels=9)
    import torchvision

    options = {"aux_logits": False, "init_weights": False} if name in ("inception_v3", "googlenet") else {}
    return torchvision.models.get_model(name, num_classes=9, **options)


def serve(contender, network, batch_size, frozen):
    """For each number of threads that is read, takes a step and prints its seconds and its peak memory."""
    import torch

    from oxteam import ops

    name, side = network.split(":")
    torch.manual_seed(0)
    model = build(name).to(memory_format=torch.channels_last).train(not frozen).requires_grad_(not frozen)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    images = torch.randn(batch_size, 3, int(side), int(side)).contiguous(memory_format=torch.channels_last)
    labels = torch.randint(9, (batch_size,))
    if contender == "compile":
        model = torch.compile(model, options={"cpp.dynamic_threads": True})  # so that the C++ is built only once
    elif contender == "oxteam":
        ops.accelerate(model)
    for line in sys.stdin:
        torch.set_num_threads(int(line))
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        started = time.perf_counter()
        optimizer.zero_grad()
        output = model(images)
        if not frozen:
            torch.nn.functional.cross_entropy(getattr(output, "logits", output), labels).backward()
            optimizer.step()
        seconds = time.perf_counter() - started
        print(seconds, int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024, flush=True)


def step(process, threads):
    print(threads, file=process.stdin, flush=True)
    return tuple(map(float, process.stdout.readline().split()))


def compare(network, args):
    with ExitStack() as stack:
        pipes = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "text": True,
            "env": os.environ | malloc.ENVIRONMENT,
        }
        command = [sys.executable, __file__, network, "--batch-size", str(args.batch_size)]
        command += [*["--frozen"] * args.frozen, "--serve"]
        processes = [stack.enter_context(subprocess.Popen([*command, name], **pipes)) for name in args.contenders]
        for threads in args.threads:
            rounds = [[step(process, threads) for process in processes] for _ in range(WARM_UP + args.rounds)][WARM_UP:]
            by_contender = list(zip(*rounds, strict=True))
            speeds = [f"{args.batch_size / median(seconds for seconds, _ in each):.1f}" for each in by_contender]
            memory = " / ".join(f"{max(peak for _, peak in each) / 1e9:.2f}" for each in by_contender)
            fastest = min(by_contender[1:], key=lambda each: median(seconds for seconds, _ in each))
            ratios = [theirs[0] / ours[0] for ours, theirs in zip(by_contender[0], fastest, strict=True)]
            ratio = f"**{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})"
            print(
                f"| {network.replace(':', ', ')} px | {threads} | {' | '.join(speeds)} | {ratio} | {memory} |",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=NETWORKS, help="a torchvision or Hugging Face name:pixels")
    parser.add_argument("--contenders", nargs="+", default=CONTENDERS, choices=CONTENDERS)
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 1])
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--frozen", action="store_true", help="forward passes only")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        return serve(args.serve, args.networks[0], args.batch_size, args.frozen)
    print(f"| images/s | threads | {' | '.join(args.contenders)} | to the faster peer | memory, GB |")
    print("|---" * (4 + len(args.contenders)) + "|")
    for network in args.networks:
        compare(network, args)


if __name__ == "__main__":
    main()
