import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

from covey.methods.finp.curvature import differentiate, draw_records, hutchinson_trace, top_eigenvalue
from covey.methods.finp.penalties import jacobian_norms, log_row_norms, row_norm_penalty, traced
from covey.methods.finp.record_trace import is_piecewise_linear, trace_by_record, watching
from support.toys import toy


@pytest.fixture
def generator():
    torch.manual_seed(0)
    return torch.Generator().manual_seed(0)


def quadratic(hessian):
    theta = torch.ones(len(hessian), requires_grad=True)
    return differentiate(theta @ torch.tensor(hessian) @ theta / 2, [theta])


def norms_of(model, inputs, iterations, generator):
    return jacobian_norms(*traced(model, inputs, model), iterations, generator)


def exact_hessian(model, inputs, targets):
    named = dict(model.named_parameters())

    def loss(flat):
        pieces = zip(named.items(), flat.split([value.numel() for value in named.values()]), strict=True)
        state = {name: piece.view_as(value) for (name, value), piece in pieces}
        return cross_entropy(functional_call(model, state, inputs), targets)

    return torch.autograd.functional.hessian(loss, nn.utils.parameters_to_vector(named.values()))


def test_the_quadratic_test_vector(generator):
    gradient, product = quadratic([[2.0, 1.0], [1.0, 3.0]])
    assert top_eigenvalue(product, gradient, 5, generator)[0] == pytest.approx(3.618034, abs=1e-5)
    assert {hutchinson_trace(product, gradient, 1, generator) for _ in range(20)} == {3, 7}
    assert hutchinson_trace(product, gradient, 400, generator) == pytest.approx(5, abs=0.3)


@pytest.mark.parametrize("start", [[0.0, 0.0], [1.0, 0.0]])
def test_a_useless_start_still_finds_the_eigenvalue_of_largest_magnitude(generator, start):
    _, product = quadratic([[2.0, 0.0], [0.0, -3.0]])
    assert top_eigenvalue(product, torch.tensor(start), 2, generator)[0] == pytest.approx(-3)


@pytest.mark.parametrize("activation", [nn.Tanh, nn.ReLU])
def test_a_nodes_curvature_agrees_with_the_exact_hessian(generator, activation):
    federation = toy("finp", {"lanczos_steps": 15, "trace_probes": 300, "hessian_records": 200}, options={"train": 200})
    site = federation.site("0")
    site.model = nn.Sequential(nn.Linear(12, 5), activation(), nn.Dropout(0.5), nn.Linear(5, 4))
    eigenvalue, trace = federation.experiment.method.curvature(site)
    hessian = exact_hessian(site.model.eval(), *site.data.train.tensors)
    assert eigenvalue == pytest.approx(max(torch.linalg.eigvalsh(hessian).tolist(), key=abs), rel=1e-3)
    assert trace == pytest.approx(hessian.trace().item(), rel=0.06)


def test_the_trace_by_record_holds_for_convolutions_and_batch_norm(generator):
    layers = nn.Conv2d(2, 4, 3, 2, 1, groups=2), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(2), nn.Linear(4, 2), nn.Flatten(), nn.Linear(8, 3)).eval()
    inputs, targets = torch.randn(40, 2, 8, 8), torch.randint(3, (40,))
    with watching(model) as passes:
        logits = model(inputs)
    assert is_piecewise_linear(logits)
    weights, parameters = torch.full((40,), 1 / 40), list(model.parameters())
    traces = torch.tensor([trace_by_record(logits, weights, passes, parameters, generator) for _ in range(30)])
    assert traces.mean().item() == pytest.approx(exact_hessian(model, inputs, targets).trace().item(), rel=0.05)


def test_curved_layers_and_reused_weights_are_left_to_hutchinson():
    layer, inputs = nn.Linear(3, 3), torch.ones(2, 3)
    assert not is_piecewise_linear(nn.LayerNorm(3)(layer(inputs)))
    assert not is_piecewise_linear(layer(layer(inputs).relu()))


def test_drawn_records_favour_doubt_and_stay_unbiased(generator):
    logits, targets, values = 4 * torch.randn(100, 3), torch.randint(3, (100,)), torch.rand(100)
    doubt = 1 - logits.softmax(1)[range(100), targets]
    draws = [draw_records(logits, targets, 20, generator) for _ in range(200)]
    assert all(len(set(chosen.tolist())) == 20 and doubt[chosen].mean() > doubt.mean() for chosen, _ in draws)
    estimates = torch.stack([(doubt * values)[chosen] @ weights for chosen, weights in draws])
    assert estimates.mean().item() == pytest.approx((doubt * values).mean().item(), rel=0.03)


def test_the_jacobian_norm_and_its_gradient_agree_with_the_exact_jacobian(generator):
    model, inputs = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)), torch.randn(5, 6)
    jacobians = [torch.autograd.functional.jacobian(model, row, create_graph=True) for row in inputs]
    exact = torch.linalg.matrix_norm(torch.stack(jacobians), 2)
    converged = norms_of(model, inputs, 100, generator)
    torch.testing.assert_close(converged, exact)
    gradients = [torch.autograd.grad(norms.mean(), model[0].weight) for norms in (converged, exact)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-3)
    assert 0.85 < norms_of(model, inputs, 3, generator).mean() / exact.mean() <= 1.0001


def test_token_ids_take_the_jacobian_by_their_embeddings(generator):
    model = nn.Sequential(nn.Embedding(9, 2), nn.Flatten(), nn.Linear(8, 3))
    norms = norms_of(model, torch.randint(9, (2, 4)), 60, generator)
    torch.testing.assert_close(norms, torch.linalg.matrix_norm(model[2].weight, 2).expand(2))


def test_the_row_norm_test_vector():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    model[0].weight.data, model[1].weight.data = torch.tensor([[3.0, 4.0], [1.0, 0.0]]), torch.tensor([[1.0, 2.0]])
    assert log_row_norms(model).exp().item() == pytest.approx(11.180340, abs=1e-5)
    loss = 0.8 + 0.5 * 0.6 * row_norm_penalty(model, torch.tensor(0.8))
    loss.backward()
    assert loss.item() == pytest.approx(1.04)
    torch.testing.assert_close(model[0].weight.grad, torch.tensor([[0.0288, 0.0384], [0, 0]]))
    torch.testing.assert_close(model[1].weight.grad, torch.tensor([[0.048, 0.096]]))
