"""The peers that survive lost machines, torchft and hivemind, on stock_ddp.py's model and data. One process a rank.

Run only inside the lab: both listen on every address. Neither's telemetry, relays nor port mapping is on.
"""

import json
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import stock_ddp
import timm
import torch
import torch.nn.functional as F

SLICE = 32
MOST_SECONDS = 100


def with_torchft(args, model, first_host, own_host):
    os.environ["TORCHFT_USE_OTEL"] = "false"
    import torchft
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer(f"{first_host}:29510", min_replicas=2) if args.rank == 0 else None
    store = torch.distributed.TCPStore(own_host, 0, is_master=True, wait_for_workers=False)
    optimizer, patience = torch.optim.AdamW(model.parameters(), 1e-4), timedelta(minutes=3)
    manager = torchft.Manager(
        pg=torchft.ProcessGroupGloo(patience),
        load_state_dict=model.load_state_dict,
        state_dict=model.state_dict,
        min_replica_size=2,
        rank=0,
        world_size=1,
        store_addr=own_host,
        store_port=store.port,
        lighthouse_addr=f"http://{first_host}:29510",
        replica_id=f"rank{args.rank}",
        hostname=own_host,
        init_sync=False,
        timeout=patience,
        quorum_timeout=patience,
        connect_timeout=patience,
    )
    stock_ddp.train(args, torchft.DistributedDataParallel(manager, model), torchft.Optimizer(manager, optimizer))
    return lighthouse


def with_hivemind(args, model, first_host, own_host):
    """Each peer adds slices at its own pace until the batch is full. Prints when each of its slices ended."""
    import hivemind

    meeting = Path(args.rendezvous)
    while args.rank and not meeting.exists():
        time.sleep(0.1)
    closed = {"nat_port_map": False, "auto_nat": False, "use_relay": False, "use_ipfs": False}
    first = [meeting.read_text()] if args.rank else []
    dht = hivemind.DHT(first, start=True, host_maddrs=[f"/ip4/{own_host}/tcp/0"], startup_timeout=60, **closed)
    optimizer = hivemind.Optimizer(
        dht=dht,
        run_id="lab",
        target_batch_size=args.batch_size,
        batch_size_per_step=SLICE,
        optimizer=torch.optim.AdamW(model.parameters(), 1e-4),
        matchmaking_time=5,  # its default of 15 s is for the internet
        allreduce_timeout=60,  # these default to the matchmaking time, which the slow machine would miss
        next_chunk_timeout=30,
        averager_opts={"target_group_size": 2, "request_timeout": 2},  # so that a full group need not wait
        tracker_opts={"min_refresh_period": 0.2, "default_refresh_period": 0.5, "max_refresh_period": 1},
    )
    if not args.rank:
        meeting.with_suffix(".draft").write_text(str(dht.get_visible_maddrs()[0]))
        meeting.with_suffix(".draft").rename(meeting)
    while optimizer.tracker.global_progress.num_peers < 2:  # or the first to start would take a step alone
        optimizer.tracker.report_local_progress(0, 1)
        time.sleep(0.5)
    meeting.with_suffix(f".{args.rank}").touch()
    while not meeting.with_suffix(f".{1 - args.rank}").exists():
        time.sleep(0.1)
    args.batch_size, ends = 2 * SLICE, []
    for images, labels in stock_ddp.batches(args):
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append((time.monotonic(), optimizer.local_epoch))
        if optimizer.local_epoch >= args.steps or ends[-1][0] > ends[0][0] + MOST_SECONDS:
            break
    print(json.dumps(ends))
    return optimizer


def main():
    peer, first_host, own_host = (sys.argv.pop(1) for _ in range(3))
    args = stock_ddp.arguments()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    run = {"torchft": with_torchft, "hivemind": with_hivemind}[peer]
    _kept_alive = run(args, timm.create_model(args.model, num_classes=9), first_host, own_host)
    sys.stdout.flush()
    time.sleep(3600)  # the other rank may still need this one; the lab ends both


if __name__ == "__main__":
    main()
