import multiprocessing
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from commands import run
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2

from oxteam import UserError, ops

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
LAYOUTS = ["planes", "interleaved", "gaps"]


def laid_out(x, layout):
    """(N)CHW `x` with other strides."""
    if layout == "gaps":
        return torch.stack([x, x], -1)[..., 0]
    return x.contiguous() if layout == "planes" else x.movedim(-3, -1).contiguous().movedim(-1, -3)


@st.composite
def cases(draw):
    """Bytes as (N)CHW, a mean, a std, and the layouts of the input and of `out`. Some are large enough for threads."""
    channels = draw(st.sampled_from([1, 2, 3, 3, 4, 5, 70]))
    sides = st.one_of(st.integers(0, 9), st.integers(90, 200 if channels < 70 else 99))
    shape = *draw(st.lists(st.integers(1, 3), max_size=1)), channels, draw(sides), draw(sides)
    noise = np.random.default_rng(draw(st.integers(0, 99)))
    mean, std = (noise.uniform(0.1, 2, draw(st.sampled_from([(), channels]))).tolist() for _ in range(2))
    layouts = draw(st.sampled_from(LAYOUTS)), draw(st.sampled_from([None, *LAYOUTS]))
    return noise.integers(0, 256, shape, dtype=np.uint8), mean, std, *layouts


def reference(x, mean, std):
    return (x - np.reshape(mean, (-1, 1, 1))) / np.reshape(std, (-1, 1, 1))


@pytest.mark.parametrize("device", DEVICES)
@given(cases())
def test_to_normalized_agrees_with_numpy(device, case):
    pixels, mean, std, source, target = case
    images = laid_out(torch.from_numpy(pixels).to(device), source).movedim(-3, -1)
    out = target and laid_out(torch.full(pixels.shape, torch.nan, device=device), target)
    result = ops.to_normalized(images, mean, std, out=out)
    np.testing.assert_allclose(result.cpu().numpy(), reference(pixels / 255, mean, std), atol=5e-6)
    assert result.dtype == torch.float32 and (result.is_contiguous() if out is None else result is out)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@given(cases())
def test_normalize_and_its_gradient_agree_with_numpy(device, dtype, case):
    pixels, mean, std, source, target = case
    x = laid_out((torch.from_numpy(pixels) / 99).to(device, dtype), source)

    def check(result, expected):
        torch.testing.assert_close(result.cpu(), torch.from_numpy(expected).to(dtype))

    values = x.cpu().double().numpy()
    if target:
        out = laid_out(torch.full_like(x, torch.nan), target)
        assert ops.normalize(x, mean, std, out=out) is out
        check(out, reference(values, mean, std))
    result = ops.normalize(x.requires_grad_(), mean, std)
    check(result, reference(values, mean, std))
    assert source == "gaps" or (result if source == "planes" else result.movedim(-3, -1)).is_contiguous()
    result.backward(laid_out(x.detach(), target or "planes"))
    check(x.grad, reference(values, 0, std))


@pytest.mark.parametrize("device", DEVICES)
def test_0_and_255_give_exactly_0_and_1(device):
    images = torch.tensor([0, 255], dtype=torch.uint8, device=device).repeat(99, 99 * 3).view(99, -1, 3)
    for layout in LAYOUTS:
        out = laid_out(torch.empty(3, 99, 198, device=device), layout)
        assert ops.to_tensor(images, out=out).unique().tolist() == [0, 1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("shape", [(3, 4, 5), (2, 3, 2, 3)], ids=str)
def test_gradcheck_and_opcheck(device, shape):
    for layout in LAYOUTS:
        x = laid_out(torch.rand(shape, dtype=torch.float64, device=device), layout).requires_grad_()
        assert torch.autograd.gradcheck(lambda x: ops.normalize(x, MEAN, STD), x, check_forward_ad=True)
        assert torch.autograd.gradgradcheck(lambda x: ops.normalize(x, MEAN, STD) ** 2, x)
        for given_x in (x, (255 * x).byte()):
            assert set(torch.library.opcheck(torch.ops.oxteam.standardise, (given_x, MEAN, STD)).values()) == {
                "SUCCESS"
            }
    learnt = [torch.tensor(each, dtype=torch.float64, device=device, requires_grad=True) for each in (MEAN, STD)]
    assert torch.autograd.gradcheck(ops.normalize, (x, *learnt))


@pytest.mark.parametrize("device", DEVICES)
def test_compile_vmap_and_export_accept_them(device):
    images = torch.randint(256, (2, 5, 6, 3), dtype=torch.uint8, device=device)
    weight, normalize = torch.tensor(2.0, device=device, requires_grad=True), ops.Normalize(MEAN, STD)

    def work(images, weight):
        filled = ops.to_normalized(images, 0.5, STD, out=torch.empty(2, 3, 5, 6, device=device))
        return (normalize(ops.to_tensor(images) * weight) * filled).sum()

    compiled = torch.compile(work, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor")
    eager, traced = (each(images, weight) for each in (work, compiled))
    torch.testing.assert_close(traced, eager)
    torch.testing.assert_close(*(torch.autograd.grad(each, weight) for each in (traced, eager)))
    x = ops.to_tensor(images)
    torch.testing.assert_close(torch.vmap(normalize)(x), normalize(x))
    torch.testing.assert_close(torch.export.export(normalize, (x,)).module()(1 - x), normalize(1 - x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_result_too_large_for_the_cache_with_planes_that_start_anywhere(dtype):
    x = torch.rand(40, 3, 211, 197, dtype=dtype)
    out = torch.empty(x.numel() + 1, dtype=dtype)[1:].view(x.shape)
    np.testing.assert_allclose(ops.normalize(x, MEAN, STD, out=out), reference(x.numpy(), MEAN, STD), atol=1e-6)


def test_out_may_be_the_input_or_overlap_it():
    x = torch.rand(3, 3, 40, 40)
    expected = ops.normalize(x[:2], MEAN, STD)
    torch.testing.assert_close(ops.normalize((copy := x.clone())[:2], MEAN, STD, out=copy[1:]), expected)
    torch.testing.assert_close(ops.normalize(x[:2], MEAN, STD, out=x[:2]), expected)
    product = x * torch.ones((), requires_grad=True)
    ops.normalize(x, MEAN, STD, out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


@pytest.mark.parametrize("mode", ["RGB", "L", "RGBA"])
def test_the_modules_drop_into_torchvision_pipelines(mode):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), dtype=np.uint8)).convert(mode)
    mean, std = [0.4, 0.5, 0.6, 0.7][: len(mode)], [0.2]
    crop = transforms.CenterCrop(8)
    expected = transforms.Compose([crop, transforms.ToTensor(), transforms.Normalize(mean, std)])(picture)
    torch.testing.assert_close(transforms.Compose([crop, ops.ToTensor(), ops.Normalize(mean, std)])(picture), expected)
    for first in ([], [v2.ToImage()]):
        image, label = v2.Compose([*first, v2.CenterCrop(8), ops.ToNormalized(mean, std)])(picture, 7)
        torch.testing.assert_close((image, label), (expected, 7))


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_children_work_after_their_parent_used_threads():
    images = np.random.default_rng(0).integers(0, 256, (400, 400, 3), dtype=np.uint8)
    expected = ops.to_tensor(images)
    loader = DataLoader([images], None, num_workers=1, collate_fn=ops.to_tensor, multiprocessing_context="fork")
    assert next(iter(loader)).equal(expected)
    # Unlike a DataLoader's, this child does not set torch to one thread.
    child = multiprocessing.get_context("fork").Process(target=ops.to_tensor, args=(images,), daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.parametrize("check", ["interpreted", pytest.param("compiled", marks=pytest.mark.slow)])
def test_the_triton_kernels_with_no_gpu(check):
    pytest.importorskip("triton")
    env = {"TRITON_INTERPRET": "1"} if check == "interpreted" else {}
    done = run([sys.executable, Path(__file__).with_name("triton_checks.py"), check], env=env)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("device", DEVICES[1:])
def test_a_gpu_runs_the_triton_kernel(device):
    images = torch.zeros(8, 8, 3, dtype=torch.uint8, device=device)
    ops.to_tensor(images)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ops.to_tensor(images)
    assert "interleaved_to_planes" in {event.name for event in profile.events()}


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: ops.normalize(torch.zeros(3, 4, 4), 0, [1, 0, 1]), r"not zero, found \[1.0, 0.0, 1.0\]"),
        (lambda: ops.Normalize(0, 0), "not zero"),
        (lambda: ops.normalize(torch.zeros(3, 4, 4), float("nan"), 1), "finite mean, found"),
        (lambda: ops.normalize(torch.zeros(3, 4, 4).byte(), 0, 1), "floating-point tensor, found torch.uint8"),
        (lambda: ops.normalize(torch.zeros(1, 1, 3, 4, 4), 0, 1), r"3 dimensions \(CHW\) or 4 \(NCHW\), found 5"),
        (lambda: ops.normalize(torch.zeros(1, 4, 4), MEAN, 1), "found 3 for an image of 1 channel"),
        (lambda: ops.normalize(torch.zeros(3, 4, 4), "red", 1), "a number, or one a channel, found"),
        (lambda: ops.normalize(torch.ones(3, 1, 1).requires_grad_(), 0, 1, torch.ones(3, 1, 1)), "no gradient with"),
        (lambda: ops.to_tensor(torch.zeros(4, 4, 3)), "uint8 images of shape HWC or NHWC, found torch.float32"),
        (lambda: ops.to_tensor(np.zeros((1, 1, 4, 4, 3), np.uint8)), r"found torch.uint8 \(1, 1, 4, 4, 3\)"),
        (lambda: ops.to_tensor(np.zeros((4, 4, 3), np.uint8), torch.empty(4, 4, 3)), r"\(3, 4, 4\) on cpu, found"),
        (lambda: ops.vegetation_mask(np.zeros((4, 4, 1), np.uint8), "hsv"), "RGB images"),
        (lambda: ops.vegetation_mask(np.zeros((4, 4, 3), np.uint8), "ndvi"), "'hsv' or 'exg', found 'ndvi'"),
    ],
)
def test_mistakes_say_what_was_found_and_what_is_expected(call, message):
    with pytest.raises(UserError, match=message):
        call()


@pytest.mark.parametrize("device", DEVICES)
def test_vegetation_masks_agree_with_opencv(device):
    noise = np.random.default_rng(0)
    batch = np.stack([noise.integers(1, 256, (60, 70, 3)), noise.normal((90, 140, 60), 25, (60, 70, 3)).clip(1, 255)])
    batch = batch.astype(np.uint8)
    hsv, exg = (ops.vegetation_mask(torch.from_numpy(batch).to(device), method).cpu() for method in ("hsv", "exg"))
    for at, pixels in enumerate(batch):
        hue, saturation, value = cv2.split(cv2.cvtColor(pixels.astype(np.float32), cv2.COLOR_RGB2HSV))
        green = (abs(hue - 120) < 50.001) & (255 * saturation > 39.999) & (value >= 40)
        np.testing.assert_array_equal(hsv[at], green)
        red_share, green_share, blue_share = (pixels / pixels.sum(-1, keepdims=True)).transpose(2, 0, 1)
        excess = ((2 * green_share - red_share - blue_share + 1) / 3 * 255 + 1e-9).astype(np.uint8)
        np.testing.assert_array_equal(exg[at], cv2.threshold(excess, 0, 1, cv2.THRESH_OTSU)[1])
        assert 0.1 < green.mean() < 0.99
