"""A model's outputs, computed across machines that may be lost."""

import pytest
import torch
from toys import points, seeded
from workloads import Faulty, HeavyInputs, arm

from oxteam.errors import NoWorkerLeft
from oxteam.report.progress import Progress
from oxteam.team.team import one_worker_of
from oxteam.train.inference import Inference

pytestmark = pytest.mark.slow


@pytest.fixture
def model(tmp_path):
    return seeded(lambda: Faulty(tmp_path, 16)).eval()


def assert_are_the_first(outputs, model, rows):
    torch.testing.assert_close(outputs, model(points(rows).tensors[0][: len(outputs)]), atol=1e-12, rtol=0)


@pytest.mark.parametrize("is_alone", [False, True])
def test_every_row_is_scored_once_though_a_worker_dies(team, model, tmp_path, is_alone):
    with Inference(
        model, HeavyInputs(200), 8, one_worker_of(team, "ann") if is_alone else team, Progress()
    ) as inference:
        inference.outputs(range(32), "")
        arm(tmp_path, "validation", "os._exit(1)")
        outputs = inference.outputs(range(200), "")
    assert len(outputs) == 200 and not (tmp_path / "validation").exists()
    assert_are_the_first(outputs, model, 200)


def test_a_team_that_slows_down_stops_at_its_time_with_no_gap(lab, team, model):
    files = [lab.folder / name / "slowness" for name in ("ann", "boss")]
    with Inference(model, HeavyInputs(400, 0.001), 8, team, Progress()) as inference:
        inference.outputs(range(400), "")
        try:
            for file, slowness in zip(files, ("50", "150"), strict=True):
                file.write_text(slowness)
            outputs = inference.outputs(range(400), "", seconds=3)
        finally:
            for file in files:
                file.unlink()
    assert 16 <= len(outputs) < 400
    assert_are_the_first(outputs, model, 400)


def test_a_machine_that_has_gone_is_not_waited_for_in_vain(lab, team, model):
    with lab.joined("brief"):
        team.wait_for(3)
        with Inference(model, HeavyInputs(32), 8, one_worker_of(team, "brief"), Progress()) as inference:
            lab.kill("brief")
            with pytest.raises(NoWorkerLeft, match="brief"):
                inference.outputs(range(32), "")
