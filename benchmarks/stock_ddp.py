"""The peer: stock DistributedDataParallel over Gloo, fed by a torchvision DataLoader. One process a rank."""

import argparse
import csv
import json
import time
from pathlib import Path

import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from PIL import Image
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision.transforms import v2


class Weeds(Dataset):
    def __init__(self, data, size):
        self.images = data / "images"
        self.rows = list(csv.reader((data / "fold0" / "train.csv").read_text().splitlines()))[1:]
        self.transform = v2.Compose(
            [
                v2.PILToTensor(),
                v2.Resize((size, size)),
                v2.RandomHorizontalFlip(),
                v2.RandomVerticalFlip(),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
            ]
        )

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        name, label = self.rows[row]
        return self.transform(Image.open(self.images / name).convert("RGB")), int(label)


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rank", type=int, required=True)
    parser.add_argument("--rendezvous", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--image-size", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--tuned", action="store_true", help="channels_last, a fused optimizer, no gradient copies")
    return parser.parse_args()


def batches(args):
    dataset = Weeds(args.data, args.image_size)
    sampler = DistributedSampler(dataset, 2, args.rank)
    # No loader processes: every core is already computing.
    loader = DataLoader(dataset, args.batch_size // 2, sampler=sampler, drop_last=True)
    for epoch in range(10**6):
        sampler.set_epoch(epoch)
        yield from loader


def train(args, model, optimizer):
    """Prints when each step ended."""
    times = []
    for _, (images, labels) in zip(range(args.steps), batches(args), strict=False):
        optimizer.zero_grad()
        layout = torch.channels_last if args.tuned else torch.contiguous_format
        F.cross_entropy(model(images.contiguous(memory_format=layout)), labels).backward()
        optimizer.step()
        times.append(time.monotonic())
    print(json.dumps(times), flush=True)


def main():
    args = arguments()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=args.rendezvous, rank=args.rank, world_size=2)
    model = timm.create_model(args.model, num_classes=9)
    if args.tuned:
        model.to(memory_format=torch.channels_last)
    model = DistributedDataParallel(model, gradient_as_bucket_view=args.tuned)
    train(args, model, torch.optim.AdamW(model.parameters(), 1e-4, fused=args.tuned or None))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
