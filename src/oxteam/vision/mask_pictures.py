"""`oxteam mask`: pictures that show what a vegetation mask keeps."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from oxteam import storage
from oxteam.ops import vegetation_mask
from oxteam.vision.data import images
from oxteam.vision.recipe import Mask

_SIDE = 512
_GAP = 8


def write(paths: Sequence[Path], method: Mask, folder: Path) -> Iterator[tuple[Path, float]]:
    """Yield each picture's file, before on its left and after on its right, and the share of pixels kept."""
    taken: set[str] = set()
    for path in paths:
        before = images.load_within(path, _SIDE)
        kept = vegetation_mask(before, method).numpy()
        gap = np.full((len(before), _GAP, 3), 255, dtype=np.uint8)
        name, namesakes = f"{path.stem[:100]}-{method}.png", 1
        while name.casefold() in taken:
            name = f"{path.stem[:100]}-{(namesakes := namesakes + 1)}-{method}.png"
        taken.add(name.casefold())
        with storage.replacing(folder / name) as draft:
            Image.fromarray(np.hstack([before, gap, before * kept[..., None]])).save(draft)
        yield folder / name, float(kept.mean())
