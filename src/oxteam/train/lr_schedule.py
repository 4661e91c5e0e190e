"""The learning-rate schedule of the built-in recipes."""

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

_WARM_UP_SHARE = 0.25


def one_cycle(optimizer: Optimizer, steps: int) -> LambdaLR:
    """Straight up to the optimizer's own rate, and straight down to nothing."""

    def share(done: int) -> float:
        rising, falling = (done + 1) / (_WARM_UP_SHARE * steps), (steps - done) / ((1 - _WARM_UP_SHARE) * steps)
        return max(0.0, min(rising, falling, 1.0))

    return LambdaLR(optimizer, share)
