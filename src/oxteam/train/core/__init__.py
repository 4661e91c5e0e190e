"""What the driver and the workers share: the specification of a run, its batches and its buffers."""
