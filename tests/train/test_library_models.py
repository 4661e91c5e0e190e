"""Models of Hugging Face and torchvision as they are, and what a step may return."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import torchvision
from commands import run
from plain_fit import Job, assert_as_in_a_plain_loop, made, warnings_in
from torch.utils.data import TensorDataset
from torchvision.models import detection
from toys import assert_same, mlp, points

import oxteam

pytestmark = pytest.mark.usefixtures("one_thread")

transformers = pytest.importorskip("transformers")

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}


def bert(kind="BertForSequenceClassification", dropout=0.0):
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    return getattr(transformers, kind)(transformers.BertConfig(vocab_size=30, num_labels=3, **SIZES, **rates)).double()


def sentences(rows=60, label="labels"):
    ids = torch.randint(1, 30, (rows, 8), generator=torch.Generator().manual_seed(rows))
    masks = (torch.arange(8) < 3 + ids[:, :1] % 6).long()
    return [{"input_ids": x, "attention_mask": mask, label: x[0] % 3} for x, mask in zip(ids, masks, strict=True)]


def own_loss(model, batch):
    return model(**batch).loss


def accuracy(logits, labels):
    return (logits.argmax(-1) == labels).double().mean()


@pytest.mark.parametrize(
    "how",
    [
        {"step": None},
        {"step": None, "loss": F.cross_entropy},
        {"step": None, "loss": lambda output, target: F.cross_entropy(output.logits, target)},
        {"step": lambda model, batch: model(**batch)},
    ],
    ids=["its own loss", "a loss of the logits", "a loss of the output", "a step that returns the output"],
)
def test_a_text_classifier(capsys, how):
    metrics = {"accuracy": accuracy, "again": lambda output, labels: accuracy(output.logits, labels)}
    options = {"validation": sentences(20), "metrics": metrics}
    job, result = assert_as_in_a_plain_loop(lambda: Job(bert(), sentences(), step=own_loss), None, **how, **options)
    batch = torch.utils.data.default_collate(sentences(20))
    output, entry = job.model.eval()(**batch), result.history[-1]
    assert_same(entry["val_loss"], output.loss.item())
    assert entry["val_accuracy"] == entry["val_again"] == accuracy(output.logits, batch["labels"])
    assert warnings_in(capsys) == []


def test_a_masked_language_model_on_three_workers(team_of, capsys):
    masked = [row | {"labels": row["input_ids"].where(row["input_ids"] % 5 == 0, -100)} for row in sentences()]
    assert_as_in_a_plain_loop(lambda: Job(bert("BertForMaskedLM"), masked, step=own_loss), team_of(3), step=None)
    assert warnings_in(capsys) == []


def test_a_column_called_label_and_one_of_text_are_understood():
    models = made(bert), made(bert)
    for model, rows in zip(
        models, (sentences(), [row | {"text": "a"} for row in sentences(label="label")]), strict=True
    ):
        oxteam.fit(model, rows, progress=False)
    assert_same(*models)


def test_wav2vec2_with_its_weight_norm(team_of, capsys):
    def make():
        rates = ("hidden_dropout", "attention_dropout", "activation_dropout", "layerdrop", "mask_time_prob")
        convolutions = {"conv_dim": (8,), "conv_stride": (4,), "conv_kernel": (8,), "num_conv_pos_embedding_groups": 2}
        config = transformers.Wav2Vec2Config(num_labels=3, **SIZES, **convolutions, **dict.fromkeys(rates, 0.0))
        sounds = [{"input_values": x.repeat(8), "labels": y} for x, y in points(60)]
        return Job(transformers.Wav2Vec2ForSequenceClassification(config).double(), sounds, step=own_loss)

    assert_as_in_a_plain_loop(make, team_of(2), step=None)
    assert warnings_in(capsys) == []


@pytest.mark.slow
def test_bert_and_resnet18_in_float32_get_no_warning(capsys):
    oxteam.fit(bert(dropout=0.1).float(), sentences(64), progress=False)
    images = TensorDataset(torch.randn(64, 3, 32, 32), torch.arange(64) % 10)
    oxteam.fit(torchvision.models.resnet18(num_classes=10), images, loss=F.cross_entropy, progress=False)
    assert warnings_in(capsys) == []


def test_a_detection_model_gives_a_dict_of_losses(capsys):
    def make():
        backbone = torch.nn.Conv2d(3, 4, 8, 8)
        backbone.out_channels = 4
        anchors = detection.anchor_utils.AnchorGenerator(((8, 16),), ((1.0,),))
        model = detection.RetinaNet(backbone, 2, 32, 32, anchor_generator=anchors, score_thresh=0).double()
        boxes = [torch.tensor([[1, 2, 14 + row % 9, 17]]).double().repeat(1 + row % 2, 1) for row in range(50)]
        rows = [(torch.rand(3, 32, 32).double(), {"boxes": b, "labels": torch.ones(len(b)).long()}) for b in boxes]
        options = {"collate_fn": lambda samples: tuple(zip(*samples, strict=True)), "validation": rows[:21]}
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        return Job(
            model, rows, step=lambda model, batch: sum(model(*batch).values()), optimizer=optimizer, options=options
        )

    metrics = {
        "images": lambda found, truth: sum("scores" in a and "boxes" in b for a, b in zip(found, truth, strict=True))
    }
    _, result = assert_as_in_a_plain_loop(make, None, step=None, metrics=metrics)
    assert result.history[-1]["val_images"] == 21 and "val_loss" not in result.history[-1]
    assert warnings_in(capsys) == []


@pytest.mark.parametrize(
    "outputs", [lambda y: y, lambda y: y.argmax(1), lambda y: y[:, :1]], ids=["all", "one", "column"]
)
def test_a_step_may_return_its_outputs(outputs):
    def step(model, batch):
        return F.cross_entropy(y := model(batch[0]), batch[1]), outputs(y)

    options = {
        "validation": points(17),
        "metrics": {"both": lambda output, target: (output, target)},
    }  # one is left over
    job, result = assert_as_in_a_plain_loop(Job, None, step=step, loss=None, **options)
    assert_same(result.history[-1]["val_both"], (outputs(job.model(points(17).tensors[0])), points(17).tensors[1]))


def test_a_metric_that_raises_does_so_before_any_step():
    steps = []
    with pytest.raises(IndexError, match="metric 'broken'"):
        Job(mlp()).fit(None, validation=points(40), metrics={"broken": lambda o, t: o[:, 7]}, callbacks=[steps.append])
    assert not steps


def test_a_metric_may_need_all_the_validation_data():
    assert Job().fit(None, validation=points(40), metrics={"last": lambda o, t: t[39]}).history[-1][
        "val_last"
    ] in range(3)


@pytest.mark.slow
def test_the_lora_example(tmp_path):
    done = run([sys.executable, Path(__file__).parents[2] / "examples" / "lora_text.py"], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert float(done.stdout.split()[-1]) > 0.9 and "Warning:" not in done.stderr
    assert (tmp_path / "lora-adapter" / "adapter_model.safetensors").exists()
