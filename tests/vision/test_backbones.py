"""What `--model` and `--weights` accept. transformers is the reference for the networks converted from it."""

import csv
import hashlib
import json
import re
import shutil
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import huggingface_hub
import pytest
import timm
import torch
from commands import run
from photos import COLOURS, make_photos
from PIL import Image
from safetensors.torch import load_file, save_file

from oxteam import UserError, storage
from oxteam.report import plots
from oxteam.vision import backbones, training
from oxteam.vision.calibration import Calibration
from oxteam.vision.classifier import Classifier
from oxteam.vision.data.sources import Sources
from oxteam.vision.data.splits import Classes
from oxteam.vision.export import export
from oxteam.vision.recipe import ClassifierRecipe
from oxteam.vision.run_setup import ClassifierOptions, prepare
from oxteam.vision.scores import Scorer

ROOT = Path(__file__).parents[2]
ABC = Classes(["a", "b", "c"], ["a", "b", "c"])
MEAN, STD = [0.3, 0.5, 0.6], [0.2, 0.3, 0.4]
SMALL = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 2}
CONFIGS = {
    "vit": {"model_type": "vit", **SMALL, "intermediate_size": 52, "image_size": 28, "patch_size": 7},
    "dinov2": {"model_type": "dinov2", **SMALL, "image_size": 70, "patch_size": 14},
    "resnet": {"model_type": "resnet", "depths": [1, 2, 1, 1], "hidden_sizes": [16, 32, 32, 64]},
    "basic": {"model_type": "resnet", "depths": [2, 1, 1, 1], "hidden_sizes": [64, 8, 8, 16], "layer_type": "basic"},
    "swiglu": {"model_type": "dinov2", **SMALL, "image_size": 28, "patch_size": 14, "use_swiglu_ffn": True},
    "convnext": {"model_type": "convnext", "num_stages": 2, "depths": [1, 2], "hidden_sizes": [8, 16]},
}


def build(model, classes=ABC, **choices):
    return Classifier.build(ClassifierRecipe(model=str(model), **choices), classes, load_weights=True).eval()


def pictures(size, number=2):
    return torch.randint(256, (number, size, size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def scrambled(network):
    """So that no two tensors are alike, as the ones and zeros of a new network are."""
    generator = torch.Generator().manual_seed(0)
    for tensor in network.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.randn(tensor.shape, generator=generator)
    return network.eval()


@torch.no_grad()
def features_in_transformers(model, images, mean, std):
    seen, inputs = [], ((images / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2).contiguous()
    with model.classifier.register_forward_pre_hook(lambda _, given: seen.append(given[0])):
        model(inputs, **({"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}))
    return seen[0].flatten(1)


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """`published(kind)` is a folder as transformers writes it, and the model in it."""
    import transformers

    def publish(kind):
        folder, config = tmp_path_factory.mktemp(kind), transformers.AutoConfig.for_model(**CONFIGS[kind], num_labels=3)
        torch.manual_seed(0)
        model = scrambled(transformers.AutoModelForImageClassification.from_config(config))
        model.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD, "size": 28}))
        return folder, model

    return publish


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A hub on this machine that serves the folder `hub.files` as every lab/ model, and an empty cache."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = server.files / self.path.rpartition("/")[2]
            found = self.path.startswith("/lab/") and file.is_file()
            self.content = file.read_bytes() if found else b""
            self.send_response(200 if found else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", hashlib.sha256(self.content).hexdigest())
            self.send_header("Content-Length", str(len(self.content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.content)

        def log_message(self, *_):
            pass

    def serve_at(port):
        template = f"http://127.0.0.1:{port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        # Old releases keep a copy of their own, and would ask the real hub.
        monkeypatch.setattr("huggingface_hub.file_download.HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", f"http://127.0.0.1:{port}")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        server.files, server.disconnect = tmp_path, lambda: serve_at(deaf.getsockname()[1])
        serve_at(server.server_port)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def train(team_of, tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "line_plot", lambda *_: "")

    def train(images, out, request=(), **choices):
        options = ClassifierOptions(tmp_path / out, **dict(request))
        return training.train(prepare(Sources(images), choices, options), team_of(1))

    return train


@pytest.mark.parametrize(
    "kind, size, library, blocks",
    [
        ("vit", None, "converted", 3),
        ("vit", 42, "converted", 3),
        ("dinov2", None, "converted", 3),
        ("dinov2", 84, "converted", 3),
        ("resnet", 40, "converted", 5),
        ("basic", 40, "converted", 5),
        ("swiglu", 42, "transformers", 3),
        ("convnext", 32, "transformers", 3),
    ],
)
def test_a_hugging_face_model_computes_what_transformers_does(published, tmp_path, kind, size, library, blocks):
    folder, reference = published(kind)
    ours, images = build(folder, image_size=size), pictures(size or 28)
    logits, features = Scorer(ours)(images)
    torch.testing.assert_close(features, features_in_transformers(reference, images, MEAN, STD), atol=1e-4, rtol=1e-4)
    assert (ours.config.library, len(backbones.blocks(ours.network))) == (library, blocks)

    ours.save(tmp_path)
    shutil.rmtree(folder)
    assert Classifier.load(tmp_path).eval()(images).equal(logits)
    with pytest.raises(RuntimeError, match="Unknown model"):
        timm.create_model(f"local-dir:{tmp_path}")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_published_weights_compute_what_transformers_does(name):
    import transformers

    ours, images = build(name), pictures(224, 1)
    reference = transformers.AutoModelForImageClassification.from_pretrained(name).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    theirs = features_in_transformers(reference, images, processor.image_mean, processor.image_std)
    torch.testing.assert_close(Scorer(ours)(images)[1], theirs, atol=1e-3, rtol=1e-3)
    assert backbones.is_cached(name)


@pytest.mark.slow
def test_timms_hub_id_is_timms_model():
    ours, reference = build("timm/resnet18.a1_in1k"), timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert ours.network.layer4[1].conv2.weight.equal(reference.layer4[1].conv2.weight)
    assert backbones.is_cached("resnet18") and ours.config.header()["version"] == 1


def test_a_model_is_downloaded_once_and_then_needs_no_network(hub, published, monkeypatch):
    hub.files, reference = published("dinov2")
    monkeypatch.setitem(sys.modules, "transformers", None)  # which makes importing it fail
    assert not backbones.is_cached("lab/tiny")
    backbones.download("lab/tiny")
    with pytest.raises(UserError, match=r"Unknown model 'runs/wedes'. There is no such folder"):
        build("runs/wedes")

    hub.disconnect()
    assert backbones.is_cached("lab/tiny")
    assert build("lab/tiny").network.cls_token.equal(reference.dinov2.embeddings.cls_token)
    for name in ("lab/other", "resnet18", "timm/resnet18.a1_in1k"):
        assert not backbones.is_cached(name)
        with pytest.raises(UserError, match=r"Cannot download .* Connect to the internet"):
            backbones.download(name)


def test_a_model_that_someone_published_with_timm(hub, tmp_path):
    theirs = scrambled(timm.create_model("test_resnet", num_classes=7))
    theirs.pretrained_cfg |= {"mean": MEAN, "input_size": (3, 48, 48)}
    timm.models._hub.save_for_hf(theirs, tmp_path, safe_serialization=True)
    ours = build("lab/theirs")
    assert (ours.config.architecture, ours.config.mean, ours.config.image_size) == ("test_resnet", MEAN, 48)
    assert ours.network.layer4[0].conv1.weight.equal(theirs.layer4[0].conv1.weight)


def test_models_that_cannot_be_used_say_why(published, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="multiple of 14, such as 98 or 112"):
        build(published("dinov2")[0], image_size=100)
    with pytest.raises(UserError, match=r"has no config\.json"):
        build(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(UserError, match="is a bert model"):
        build(tmp_path)
    for kind in ("vit", "convnext"):
        folder = published(kind)[0]
        save_file({"other": torch.ones(1)}, folder / "model.safetensors", {"format": "pt"})
        with pytest.raises(UserError, match=r": 0 of the model's \d+ tensors matched"):
            build(folder)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UserError, match=r"needs the extra \[transformers\]"):
        build(folder)


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"state_dict": prefixed("module.", state), "epoch": 3},
        lambda state: {"state_dict": prefixed("model.backbone.", state)},
        lambda state: {"model_state_dict": state, "optimizer": {"state": {0: {"exp_avg": torch.ones(2)}}}},
        lambda state: {name: tensor for name, tensor in state.items() if not re.search(r"^fc|num_batches", name)},
    ],
)
def test_weights_are_found_inside_a_training_scripts_checkpoint(tmp_path, wrap):
    state = scrambled(timm.create_model("test_resnet", num_classes=3)).state_dict()
    torch.save(wrap(state), tmp_path / "weights.pth")
    loaded = build("test_resnet", weights=str(tmp_path / "weights.pth"), image_size=32).network.state_dict()
    assert [name for name, tensor in state.items() if not loaded[name].equal(tensor)] == ["fc.weight", "fc.bias"]


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda state: {"encoder.weight": torch.ones(3)}, r": 0 of the model's \d+ tensors matched.*encoder\.weight"),
        (lambda state: {}, ": 0 of the model's"),
        (lambda state: {name: state[name] for name in ("bn1.weight", "bn1.bias")}, ": 2 of the model's"),
        (lambda state: {name: state[name] for name in state if "layer4" not in name}, "It lacks layer4"),
        (lambda state: state | {"bn1.bias": torch.ones(5)}, r"It lacks bn1\.bias"),
        (lambda state: state | {"bn1.bias": state["bn1.bias"] * torch.nan}, "holds NaN"),
        (lambda state: timm.create_model("test_resnet", layers=(1, 2, 1, 1)).state_dict(), "deeper network"),
        (lambda state: {"student": state, "teacher": state}, "several models"),
        (lambda state: torch.nn.Linear(2, 2), "It must be a state dict"),
        (lambda state: torch.ones(2), "It must be a state dict"),
    ],
)
def test_weights_that_are_not_the_models_are_refused(tmp_path, spoil, message):
    torch.save(spoil(scrambled(timm.create_model("test_resnet")).state_dict()), tmp_path / "weights.pth")
    with pytest.raises(UserError, match=message):
        build("test_resnet", weights=str(tmp_path / "weights.pth"), image_size=32)


def test_weights_under_other_names_or_for_another_size(published, tmp_path):
    folder, reference = published("vit")
    build(folder, pretrained=False).save(tmp_path)
    ours = build(tmp_path, weights=str(folder / "model.safetensors"))
    theirs = features_in_transformers(reference, pictures(28), MEAN, STD)
    torch.testing.assert_close(Scorer(ours)(pictures(28))[1], theirs, atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match=": 0 of the model's"):
        build("test_resnet", weights=str(folder / "model.safetensors"))

    state = scrambled(timm.create_model("test_vit")).state_dict()
    save_file(state, tmp_path / "vit.safetensors")
    smaller = build("test_vit", weights=str(tmp_path / "vit.safetensors"), image_size=48).network
    assert smaller.pos_embed.equal(timm.layers.resample_abs_pos_embed(state["pos_embed"], [3, 3]))


@pytest.mark.parametrize(
    "labels, names, rows",
    [
        (["0", "1", "2", "3"], ["Lantana", "Mimosa", "parthenium", "Siam weed"], {0: 0, 2: 1, 3: 2}),  # numbered anew
        (["Siam weed", "Lantana"], ["Siam weed", "Lantana"], {0: 2, 1: 0}),
        (["1", "2", "7"], ["1", "2", "7"], {0: 1, 1: 2}),
        (["0", "1", "2"], ["cat", "dog", "fox"], {}),
    ],
)
def test_an_earlier_run_keeps_what_it_learnt_of_each_class(tmp_path, labels, names, rows):
    known = Classes(["0", "1", "2"], ["Lantana", "Parthenium", "Siam weed"])
    earlier = scrambled(build("test_vit", known, pretrained=False, image_size=32, mask="exg"))
    earlier.save(tmp_path)
    later = build(tmp_path, Classes(labels, names))
    assert later.inherited == [*rows]
    (old, old_features), (new, new_features) = Scorer(earlier)(pictures(32)), Scorer(later)(pictures(32))
    torch.testing.assert_close(new_features, old_features)
    torch.testing.assert_close(new[:, [*rows]], old[:, [*rows.values()]])
    assert not rows or set(new.argmax(1).tolist()) <= set(rows)
    assert build(tmp_path, image_size=48)(pictures(48)).shape == (2, 3)


@pytest.mark.slow
def test_adding_a_species_to_a_run_and_resuming_without_it(train, published, photos, tmp_path):
    first, quick = tmp_path / "first", {"batch_size": 16, "epochs": 2}
    train(photos, "first", model=str(published("dinov2")[0]), lr=0.003, **quick)
    more = make_photos(tmp_path / "more", {"clay": (220, 220, 30), **COLOURS}, each=8)
    with pytest.raises(UserError, match="would lose the earlier run"):
        train(more, "first", {"overwrite": True}, model=str(first), **quick)

    train(more, "second", {"max_steps": 1}, model=str(first), lr=1e-7, **quick)
    earlier = load_file(first / "model.safetensors")
    shutil.rmtree(first)
    assert train(more, "second", {"resume": True})["classes"] == ["clay", "grass", "soil", "water"]
    later = load_file(tmp_path / "second" / "model.safetensors")
    assert earlier["head.weight"].abs().mean() > 1e-3
    torch.testing.assert_close(later["head.weight"][1:], earlier["head.weight"], atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "model, last_two, learning",
    [
        ("test_vit", ["blocks.4", "blocks.5"], ("blocks.4.", "blocks.5.", "norm.", "head.")),
        ("test_resnet", ["layer3.0", "layer4.0"], ("layer3.", "layer4.", "fc.")),
        ("test_convnext", ["stages.2.blocks.3", "stages.3.blocks.0"], None),
    ],
)
def test_the_last_blocks_of_a_network(model, last_two, learning):
    network = timm.create_model(model, **({"depths": (1, 1, 4, 1)} if model == "test_convnext" else {}))
    learning = learning or ("stages.2.blocks.3.", "stages.3.", "head.")
    blocks, depths = backbones.blocks(network), backbones.depths(network)
    assert blocks[-2:] == [network.get_submodule(name) for name in last_two]
    backbones.freeze_all_but_last(network, 2)
    for name, parameter in network.named_parameters():
        assert parameter.requires_grad == name.startswith(learning) == (depths[name] < 2)
    assert [*depths.values()] == sorted(depths.values(), reverse=True)
    assert set(depths.values()) == set(range(len(blocks) + 1))
    with pytest.raises(UserError, match=f"last:{len(blocks)} or fewer"):
        backbones.freeze_all_but_last(network, len(blocks) + 1)


def test_a_model_is_stored_in_the_oldest_format_that_holds_it(tmp_path):
    recipe, several = (
        ClassifierRecipe("test_resnet", pretrained=False, image_size=32),
        Classes(ABC.labels, ABC.names, True),
    )
    of_release = {"version", "architecture", "labels", "names", "image_size", "mean", "std", "model_args", "mask"}
    for classes, scale, newer in ((ABC, None, set()), (several, None, {"multi_label"}), (ABC, (0, 4095), {"scale"})):
        built = Classifier.build(recipe, classes, True, scale)
        built.save(tmp_path)
        header = storage.read_tensors(tmp_path / "model.safetensors", 2)[1]
        assert (header["version"], header.keys()) == (2 if newer else 1, of_release | newer)
        assert Classifier.load(tmp_path).config == built.config


@pytest.mark.parametrize(
    "model, size",
    [
        ("test_vit", None),  # made for 160 pixels
        ("test_vit", 48),
        ("test_resnet", 40),
        pytest.param("vit_tiny_patch16_384", None, marks=pytest.mark.slow),
        pytest.param("swinv2_tiny_window8_256", None, marks=pytest.mark.slow),
        pytest.param("maxvit_rmlp_pico_rw_256", None, marks=pytest.mark.slow),
    ],
)
def test_the_documented_lines_load_a_run_in_plain_timm(tmp_path, monkeypatch, model, size):
    ours = (
        scrambled(build(model, pretrained=False, image_size=size))
        if "test" in model
        else build(model, pretrained=False)
    )
    ours.save(tmp_path / "runs" / "weeds")
    monkeypatch.chdir(tmp_path)
    snippet, made = re.search(r"```python\n(import timm.*?)```", (ROOT / "docs/backbones.md").read_text(), re.S)[1], {}
    exec(snippet, made)
    images = pictures(ours.config.image_size, 1)
    theirs = made["model"](made["transform"](Image.fromarray(images[0].numpy()))[None])
    torch.testing.assert_close(theirs, ours(images), atol=1e-4, rtol=1e-4)
    assert made["names"] == ABC.names


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dinov2", "vit", "resnet", "swiglu", "convnext"])
def test_exporting_a_calibrated_multi_label_model(published, tmp_path, kind):
    ours, images = scrambled(build(published(kind)[0], Classes(ABC.labels, ABC.names, True))), pictures(28, 3)
    ours.save(tmp_path)
    Calibration(multi_label=True, temperature=2.0).save(tmp_path)
    export(tmp_path, model := tmp_path / "model.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(model, providers=["CPUExecutionProvider"])
    expected = (ours(images) / 2).sigmoid().detach()
    given = torch.from_numpy(session.run(None, {"images": images.numpy()})[0])
    torch.testing.assert_close(given, expected, atol=1e-4, rtol=0)
    assert session.get_modelmeta().custom_metadata_map["version"] == "2"

    Image.fromarray(images[0].numpy()).save(tmp_path / "photo.png")
    done = run([sys.executable, ROOT / "examples" / "field_device.py", model, tmp_path / "photo.png"])
    (row,) = csv.DictReader(done.stdout.splitlines())
    assert row["label"] == ";".join(name for name, p in zip(ABC.names, expected[0], strict=True) if p >= 0.5)
