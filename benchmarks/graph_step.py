"""A training step of the graph network, beside plain PyTorch, PyG and torch.compile. Linux only.

    python benchmarks/graph_step.py [--nodes N] [--edges N] [--rounds N] [--keep-memory] [CONTENDER...]

Each contender has a process, and they take turns. All start from the same weights, and must give the same first loss.
Memory is how far the process's resident size rises during a step. PyG is `pip install torch_geometric`.
"""

import argparse
import ctypes
import multiprocessing
import os
import re
from pathlib import Path
from statistics import median
from time import perf_counter

from oxteam.team.system import malloc

CONTENDERS = ("oxteam", "recomputing", "tuned=False", "pytorch", "pyg", "compile")


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def contend(name, nodes, edges, pipe):
    import graph_peers
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    from oxteam.bench.operators import Profile
    from oxteam.bench.roofline import Roofline
    from oxteam.bench.torch_backend import TorchBackend
    from oxteam.graphs import InteractionNetwork, edge_loss
    from oxteam.graphs.synthetic import generate

    torch.manual_seed(0)
    model = ours = InteractionNetwork(tuned=name != "tuned=False", recompute=name == "recomputing")
    if name in ("pytorch", "pyg", "compile"):
        model = graph_peers.in_pyg() if name == "pyg" else graph_peers.Textbook()
        model.load_state_dict(ours.state_dict())
    forward = torch.compile(model, fullgraph=True) if name == "compile" else model
    optimizer, (x, edge_index, truth) = torch.optim.Adam(model.parameters(), 5e-4, fused=True), generate(nodes, edges)

    def step():
        loss = edge_loss(forward(x, edge_index), truth)[0]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def seconds():
        started = perf_counter()
        step()
        return perf_counter() - started

    def memory():
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before = resident("VmRSS")
        step()
        return resident("VmHWM") - before, resident("VmHWM")

    def limits():
        roof, profile = Roofline.measure([TorchBackend(cpu := torch.device("cpu"))], 1, 2**31), Profile(step, cpu)
        profile.time_a_step()
        operators = profile.finish()[0]
        with FlopCounterMode(display=False) as counter:
            step()
        return roof, roof.limit(operators), sum(op["flops"] for op in operators), counter.get_total_flops()

    while True:
        pipe.send({"step": step, "seconds": seconds, "memory": memory, "limits": limits}[pipe.recv()]())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=CONTENDERS, help=", ".join(CONTENDERS))
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--edges", type=int, default=50_000)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--keep-memory", action="store_true", help="all keep freed blocks, as oxteam's workers do")
    parser.add_argument("--no-limits", action="store_true", help="leave out the roofline")
    options = parser.parse_args()
    os.environ |= malloc.ENVIRONMENT if options.keep_memory else {}

    context, pipes = multiprocessing.get_context("spawn"), {}
    for name in options.contenders:
        pipes[name], theirs = context.Pipe()
        context.Process(target=contend, args=(name, options.nodes, options.edges, theirs)).start()
        theirs.close()

    def ask(order, names=pipes):
        return {name: pipes[name].send(order) or pipes[name].recv() for name in names}

    try:
        losses = ask("step").values()
        assert max(losses) - min(losses) < 1e-4 * max(losses), losses
        memory, rounds = ask("memory"), [ask("seconds") for _ in range(options.rounds)]
        first = options.contenders[0]
        print(f"| | ms a step, median (range) | time, to {first} | MB | {first}'s memory, to it | whole process, MB |")
        print("|---|---|---|---|---|---|")
        for name in pipes:
            times, ratio = [1e3 * each[name] for each in rounds], median(each[name] / each[first] for each in rounds)
            rise, whole = memory[name]
            print(
                f"| {name} | {median(times):,.0f} ({min(times):,.0f} to {max(times):,.0f}) | {ratio:.2f} | "
                f"{rise / 1e6:,.0f} | {memory[first][0] / rise:.2f} | {whole / 1e6:,.0f} |"
            )
        profiled = [] if options.no_limits else [name for name in pipes if name in ("oxteam", "pytorch")]
        for name, (roof, limit, flops, counted) in ask("limits", profiled).items():
            print(
                f"{name}: roofline limit {1e3 * limit:,.0f} ms, or {1e3 * flops / roof.peak_flops:,.0f} ms for the "
                f"products alone, at {roof.peak_flops / 1e9:.0f} GFLOPS and {roof.bandwidth / 1e9:.0f} GB/s; "
                f"{flops:,} FLOPs, and {counted:,} by torch's counter"
            )
    finally:
        for process in multiprocessing.active_children():
            process.terminate()


if __name__ == "__main__":
    main()
