"""Reads logits as evidence for a Dirichlet distribution over the classes (Sensoy et al., 2018).

alpha = evidence(z) + 1,  S = sum(alpha),  p = alpha / S,  vacuity u = C / S
"""

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import softplus

from .tensors.weights import widen

Evidence = Literal["softplus", "exp"]

MAX_EXPONENT = 10.0


def concentration(logits: Tensor, evidence: Evidence) -> Tensor:
    """The Dirichlet's alpha, with classes along the last axis."""
    logits = widen(logits)
    return (softplus(logits) if evidence == "softplus" else logits.clamp(max=MAX_EXPONENT).exp()) + 1


def vacuity(alpha: Tensor) -> Tensor:
    """Epistemic uncertainty: 1 with no evidence, and towards 0 with much."""
    return alpha.mean(-1).reciprocal()


def uncertainties(alpha: Tensor) -> dict[str, Tensor]:
    probabilities = alpha / alpha.sum(-1, keepdim=True)
    entropy = torch.special.entr(probabilities).sum(-1)
    return {"probabilities": probabilities, "epistemic": vacuity(alpha), "aleatoric": entropy}


def evidential_loss(logits: Tensor, targets: Tensor, penalty: float, evidence: Evidence) -> Tensor:
    """The batch mean of ||y - p||^2 + penalty * KL(Dir(alpha~) || Dir(1)), where alpha~ has 1 at the true class."""
    loss: Tensor = _EvidentialLoss.apply(widen(logits), targets, penalty, evidence)  # type: ignore[no-untyped-call]
    return loss


class _EvidentialLoss(torch.autograd.Function):
    """The gradient in closed form, since autograd's graph of this loss costs a third of a small model's step.

    d||y - p||^2 / d alpha = 2 (p - y - <p - y, p>) / S
    d KL / d alpha~        = (alpha~ - 1) trigamma(alpha~) - (S~ - C) trigamma(S~)
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, penalty: float, evidence: Evidence) -> Tensor:
        rows, classes = logits.shape
        truth = targets.unsqueeze(1)
        alpha = concentration(logits, evidence)
        strength = alpha.sum(1, keepdim=True)
        probabilities = alpha / strength
        error = probabilities.scatter(1, truth, -1.0, reduce="add")
        loss = error.view(-1).dot(error.view(-1))
        # Half the gradient, until the last line.
        gradient = error.sub_((error * probabilities).sum(1, keepdim=True)).div_(strength)
        if penalty:
            wrong = alpha.scatter(1, truth, 1.0)
            # S~ is one more column, since it enters both formulas just as each alpha~ does, but negated.
            columns = torch.cat([wrong, wrong.sum(1, keepdim=True)], 1)
            excess = columns - 1
            excess[:, classes].sub_(classes - 1)
            terms = columns.lgamma().addcmul_(excess, columns.digamma(), value=-1)
            loss.add_(2 * terms[:, classes].sum() - terms.sum(), alpha=penalty)
            loss.sub_(penalty * rows * math.lgamma(classes))
            each, whole = columns.polygamma(1).mul_(excess).split_with_sizes([classes, 1], 1)
            gradient.add_((each - whole).scatter_(1, truth, 0.0), alpha=penalty / 2)
        slope = logits.sigmoid() if evidence == "softplus" else (alpha - 1) * (logits <= MAX_EXPONENT)
        context.gradient = gradient.mul_(slope).mul_(2 / rows)
        return loss.div_(rows)

    @staticmethod
    def backward(context: Any, *outer: Tensor) -> tuple[Tensor, None, None, None]:
        return context.gradient * outer[0], None, None, None
