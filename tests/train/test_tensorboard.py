"""A run's figures, read back by TensorBoard's own reader."""

import pytest
from plain_fit import Job
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import points

pytestmark = pytest.mark.usefixtures("one_thread")


def test_a_resumed_run_has_each_step_once(tmp_path):
    def fail(run):
        assert run.step < 5

    options = {
        "out": tmp_path,
        "validation": points(20),
        "metrics": {"rows": lambda o, t: len(t), "all": lambda o, t: t},
    }
    with pytest.raises(AssertionError):
        Job().fit(None, callbacks=[fail], **options)
    result = Job().fit(None, resume=True, **options)

    events = EventAccumulator(str(tmp_path)).Reload()
    logged = {tag: {each.step: each.value for each in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
    assert [each.step for each in events.Scalars("step/loss")] == list(range(1, 10))
    assert list(logged.pop("step/loss").values()) == pytest.approx(result.losses)
    assert logged.pop("step/lr") == pytest.approx(dict.fromkeys(range(1, 10), 0.1))
    for name in ("loss", "val_loss", "val_rows"):
        assert logged.pop(f"epoch/{name}") == pytest.approx({entry["step"]: entry[name] for entry in result.history})
    assert not logged
