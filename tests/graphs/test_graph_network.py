"""The network, against one that is written the usual way (benchmarks/graph_peers.py)."""

import math

import numpy as np
import pytest
import torch
from graph_peers import Textbook
from torch.utils.flop_counter import FlopCounterMode

from oxteam import UserError
from oxteam.graphs import InteractionNetwork, blocks, costs, edge_loss, linear
from oxteam.graphs.synthetic import generate
from oxteam.train.worker import devices


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def graph():
    """With a loop, a doubled edge, and isolated nodes at both ends of the numbering."""
    torch.manual_seed(0)
    edge_index = torch.cat([torch.randint(2, 38, (2, 100)), torch.tensor([[5, 6, 6], [5, 7, 7]])], 1)
    return torch.randn(41, 3), edge_index, torch.rand(103) < 0.4


def network(**options):
    torch.manual_seed(1)
    made = InteractionNetwork(**options)
    for parameter in made.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)  # biases start at zero, which would hide their faults
    return made


def outputs_and_gradients(model, x, edge_index, truth):
    x = x.to(next(model.parameters()).dtype, copy=True).requires_grad_()
    loss = edge_loss(logits := model(x, edge_index), truth)[0]
    names, inputs = zip(("x", x), *model.named_parameters(), strict=True)
    return {"logits": logits.detach(), **dict(zip(names, torch.autograd.grad(loss, inputs), strict=True))}


@pytest.fixture(scope="module")
def expected(graph):
    textbook = Textbook()
    textbook.load_state_dict(network().state_dict())
    return outputs_and_gradients(textbook.double(), *graph)


def assert_near(found, expected, tolerance):
    errors = {name: float((found[name] - value).norm() / value.norm()) for name, value in expected.items()}
    assert found["logits"].shape == expected["logits"].shape
    assert all(error < tolerance for error in errors.values()), errors


def test_it_has_the_papers_parameters():
    assert sum(parameter.numel() for parameter in InteractionNetwork().parameters()) == 132_289


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 2e-5)])
@pytest.mark.parametrize("options", [{"tuned": False}, {}, {"recompute": True}], ids=str)
def test_outputs_and_gradients(graph, expected, options, dtype, tolerance):
    assert_near(outputs_and_gradients(network(**options).to(dtype), *graph), expected, tolerance)


@pytest.mark.parametrize("recompute", [False, True])
def test_in_several_blocks_on_several_threads(graph, expected, recompute, monkeypatch):
    monkeypatch.setattr(blocks, "_ROWS_A_THREAD", 11)
    torch.set_num_threads(3)
    assert_near(outputs_and_gradients(network(recompute=recompute), *graph), expected, 2e-5)


def test_a_graph_large_enough_for_threads_to_share_each_kernel():
    sample, textbook = generate(300, 1201), Textbook()
    textbook.load_state_dict(network().state_dict())
    plain = outputs_and_gradients(textbook, *sample)
    torch.set_num_threads(2)
    first, second = (outputs_and_gradients(network(), *sample) for _ in range(2))
    assert_near(first, plain, 1e-3)  # of millions of ReLUs, one may round to the other side
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("recompute", [False, True])
def test_the_path_for_gpus(graph, expected, recompute, monkeypatch):
    for module in ("oxteam.ops.segments", "oxteam.graphs.blocks", "oxteam.graphs.linear"):
        monkeypatch.setattr(f"{module}.has_kernels", lambda like: False)
    assert_near(outputs_and_gradients(network(recompute=recompute), *graph), expected, 2e-5)


def test_under_autocast(graph, expected):
    with torch.autocast("cpu", torch.bfloat16):
        found = outputs_and_gradients(network(), *graph)
    assert (found["logits"].dtype, found["output.weight"].dtype) == (torch.bfloat16, torch.float32)
    assert_near(found, expected, 0.3)


def test_without_gradients_and_backward_twice(graph, expected):
    model = network().double()
    with torch.inference_mode():
        torch.testing.assert_close(model(graph[0], graph[1].int()), expected["logits"])
    loss = edge_loss(model(*graph[:2]), graph[2])[0]
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(model.edge_update.first.weight.grad, 2 * expected["edge_update.first.weight"])


def test_it_recomputes_when_memory_is_short(monkeypatch):
    def saved_bytes(free):
        monkeypatch.setattr(devices, "free_memory", lambda device: free)
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.nbytes), lambda _: None):
            network()(*generate(200, 1000)[:2])
        return sum(sizes)

    monkeypatch.setattr("oxteam.graphs.network._ALWAYS_KEPT_BYTES", 0)
    assert saved_bytes(10**7) < 0.5 * saved_bytes(10**9)


def test_the_loss_counts_true_edges_twice_and_averages_the_steps():
    loss, edges = edge_loss(torch.tensor([[0.0, 0.0], [2.0, -1.0]]), torch.tensor([1, 0]))
    terms = 2 * math.log(2), math.log(2), 2 * math.log1p(math.exp(-2)), math.log1p(math.exp(-1))
    assert (loss.item(), edges) == (pytest.approx(sum(terms) / 4), 2)


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize("nodes", [0, 4])
def test_a_graph_with_no_edges(tuned, nodes):
    model, nothing = network(tuned=tuned), torch.zeros(2, 0, dtype=torch.int64)
    found = outputs_and_gradients(model, torch.ones(nodes, 3), nothing, torch.zeros(0))
    assert found.pop("logits").shape == (8, 0)
    assert not any(gradient.any() for gradient in found.values())


@pytest.mark.parametrize(
    ("x", "edge_index", "complaint"),
    [
        (torch.zeros(3, 3), [[0, 1], [1, 3]], "Edge 1 names node 3, which does not exist"),
        (torch.zeros(3, 3), [[-1], [1]], "Edge 0 names node -1"),
        (torch.tensor([[0, 0, 0], [0, math.nan, 0]]), [[0], [1]], "Node 1 has a NaN"),
        (torch.zeros(3, 2), [[0], [1]], r"shape \(nodes, 3\)"),
        (torch.zeros(3, 3), [[0, 1], [1, 2], [0, 2]], r"shape \(2, edges\)"),
    ],
)
def test_mistakes(x, edge_index, complaint):
    with pytest.raises(UserError, match=complaint):
        network()(x, torch.tensor(edge_index))


@pytest.mark.parametrize(("tuned", "own_products"), [(False, False), (True, False), (True, True)])
def test_counted_flops_are_torchs(graph, tuned, own_products, monkeypatch):
    if not own_products:
        monkeypatch.setattr(linear, "_has_products", lambda like: False)
    with FlopCounterMode(display=False) as counter:
        edge_loss(network(tuned=tuned)(*graph[:2]), graph[2])[0].backward()
    assert costs.training_flops(41, 103, tuned) == counter.get_total_flops()


@pytest.mark.slow
def test_jax_gives_the_same_logits_gradients_and_update(graph, expected):
    jax = pytest.importorskip("jax", reason="needs the extra [jax]")
    from jax.example_libraries.optimizers import unpack_optimizer_state

    from oxteam.bench.jax_backend import adam_state, adam_step
    from oxteam.graphs import jax_network

    weights = {name: weight.numpy() for name, weight in network().state_dict().items()}
    sample = tuple(part.numpy() for part in (*graph[:2], graph[2].float()))
    both = jax.jit(lambda w: (jax_network.logits(w, *sample[:2]), adam_step((0.0, adam_state(w)), sample, "float32")))
    logits, (_, after) = jax.tree.map(lambda array: torch.tensor(np.array(array)), both(weights))
    by_name = unpack_optimizer_state(after)
    moved, means = ({name: one.subtree[at] for name, one in by_name.items()} for at in (0, 1))
    found = {"logits": logits} | {name: mean / 0.1 for name, mean in means.items()}
    assert_near(found, {name: expected[name] for name in found}, 2e-5)

    model = network()
    for name, parameter in model.named_parameters():
        parameter.grad = found[name]
    torch.optim.Adam(model.parameters(), 5e-4).step()
    torch.testing.assert_close(moved, dict(model.state_dict()), rtol=0, atol=1e-6)
