import pytest
import torch
from torch.distributions import Dirichlet, kl_divergence

from covey.methods.common.evidential import concentration, evidential_loss, uncertainties

LOGITS = torch.tensor([[2.0, 0.0, -1.0]], dtype=torch.float64)


@pytest.mark.parametrize(
    ("evidence", "alpha", "epistemic", "aleatoric", "squared_error", "loss"),
    [
        ("exp", (8.389056, 2, 1.367879), 0.255169, 0.792433, 0.124533, 0.239624),
        ("softplus", (3.126928, 1.693147, 1.313262), 0.489130, 1.028794, 0.362326, 0.432658),
    ],
)
def test_worked_example(evidence, alpha, epistemic, aleatoric, squared_error, loss):
    found = concentration(LOGITS, evidence)
    columns = uncertainties(found)
    assert found[0].tolist() == pytest.approx(alpha, abs=1e-5)
    assert float(columns["epistemic"]) == pytest.approx(epistemic, abs=1e-5)
    assert float(columns["aleatoric"]) == pytest.approx(aleatoric, abs=1e-5)
    assert float(evidential_loss(LOGITS, torch.tensor([0]), 0, evidence)) == pytest.approx(squared_error, abs=1e-5)
    assert float(evidential_loss(LOGITS, torch.tensor([0]), 0.5, evidence)) == pytest.approx(loss, abs=1e-5)


@pytest.mark.parametrize(("evidence", "expected"), [("exp", 0.5), ("softplus", 0.590616)])
def test_an_untrained_model_is_only_half_vacuous(evidence, expected):
    columns = uncertainties(concentration(torch.zeros(1, 6), evidence))
    assert float(columns["epistemic"]) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("evidence", ["exp", "softplus"])
@pytest.mark.parametrize("penalty", [0, 0.3])
def test_closed_form_gradient_matches_autograd(evidence, penalty):
    generator = torch.Generator().manual_seed(0)
    logits = (6 * torch.randn(40, 5, generator=generator, dtype=torch.float64)).requires_grad_()
    targets = torch.randint(5, (40,), generator=generator)
    truth = torch.eye(5, dtype=torch.float64)[targets]
    alpha = concentration(logits, evidence)
    divergence = kl_divergence(Dirichlet(truth + (1 - truth) * alpha), Dirichlet(torch.ones_like(alpha)))
    expected = ((truth - alpha / alpha.sum(1, keepdim=True)).square().sum(1) + penalty * divergence).mean()
    found = evidential_loss(logits, targets, penalty, evidence)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(3 * found, logits), torch.autograd.grad(3 * expected, logits))


@pytest.mark.parametrize("evidence", ["exp", "softplus"])
def test_extreme_bf16_logits_give_finite_gradients(evidence):
    logits = torch.tensor([[300.0, -300.0, 0.0]], dtype=torch.bfloat16, requires_grad=True)
    loss = evidential_loss(logits, torch.tensor([1]), 0.1, evidence)
    loss.backward()
    assert loss.isfinite()
    assert logits.grad.isfinite().all()
