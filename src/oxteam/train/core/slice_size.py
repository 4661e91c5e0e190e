"""The default slice size. It needs no torch, as recipes hold it."""


class AtMost(int):
    """A slice size that is only a limit: batches are cut by sample, if the job allows that."""


DEFAULT_SLICE_SIZE = AtMost(32)
