"""What a FinP round costs in CPU time beside FedAvg's, and how its ranks agree with those from converged estimates.

python benchmarks/finp_costs.py [STUDY ...] [--uci-har PATH] [--cifar10 PATH] [--mnist PATH] [--seed N]

All nodes take turns in this one process. The converged estimates use every record, 20 Lanczos steps and the exact
trace, which is within reach for the small ReLU networks. The built-in models are only timed, on default settings.
"""

import argparse
import copy
import time
from dataclasses import replace
from statistics import correlation, fmean

import torch
from finp import read_arguments
from torch import nn

from covey.methods.finp import FinP
from covey.methods.finp.curvature import Curvature
from covey.methods.finp.ranks import relative_ranks
from covey.node.config.file import load_config
from covey.node.learning.learner import Learner
from covey.node.learning.preparation import prepare

CHECKED_ROUNDS = (4, 8, 12)
IMAGES = {"classify.samples": 600, "classify.test_samples": 50}
BUILT_IN = {
    "watch": ("`signal-cnn` with LayerNorm", {}),
    "mnist": ("`image-cnn` with LayerNorm", IMAGES),
    "cifar10": ("`image-cnn` with GroupNorm", IMAGES),
}


def learners_for(settings):
    config = load_config(None, settings)
    names = [str(node) for node in range(config.nodes)]
    experiment = prepare(config, names, names)
    return {name: Learner(experiment, name, copy.deepcopy(experiment.model)) for name in names}


def play(learners, round):
    """The round's updates, and its CPU seconds."""
    began = time.process_time()
    updates = {name: learner.train(round) for name, learner in learners.items()}
    outcome = learners["0"].combine(round, updates.values())
    for learner in learners.values():
        learner.adopt(round, outcome, True)
    return updates, time.process_time() - began


def exact_trace(model, inputs):
    """For a network of linear layers and ReLUs: sum over records and classes c of p_c |d ln p_c / d parameters|^2."""
    passes, total = [], 0.0
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    hooks = [layer.register_forward_hook(lambda _, given, out: passes.append((given[0], out))) for layer in layers]
    logs = model(inputs).log_softmax(1)
    for hook in hooks:
        hook.remove()
    for column in logs.T:
        errors = torch.autograd.grad(column, [out for _, out in passes], (column / 2).exp(), retain_graph=True)
        for (given, _), error in zip(passes, errors, strict=True):
            given, error = (each.detach().reshape(len(inputs), -1, each.shape[-1]) for each in (given, error))
            total += float((given.mT @ error).square().sum() + error.sum(1).square().sum())
    return total / len(inputs)


def converged(site, weights):
    model = site.model_with(weights)
    eigenvalue, _ = FinP(hessian_records=len(site.data.train), lanczos_steps=20).curvature(replace(site, memory={}))
    return Curvature(eigenvalue, exact_trace(model, site.data.train.tensors[0]))


def agreement(learners, updates):
    """Of the one-sided ranks, and of the two-sided."""
    quick = {name: [update.notes[key] for key in Curvature._fields] for name, update in updates.items()}
    exact = {name: converged(learners[name].site, update.weights) for name, update in updates.items()}
    return [correlation(*(list(relative_ranks(each, sided).values()) for each in (quick, exact))) for sided in (1, 0)]


def measure(label, settings, rounds, checked=()):
    plain, finp = (learners_for(settings | {"method": name}) for name in ("fedavg", "finp"))
    seconds, agreements = [], []
    for round in range(1, rounds + 1):
        (_, base), (updates, own) = play(plain, round), play(finp, round)
        seconds.append((base, own))
        if round in checked:
            agreements.append(agreement(finp, updates))
    base, own = map(fmean, zip(*seconds[1:], strict=True))  # the first round pays for torch's warming up
    ranks = ", ".join(f"{fmean(values):.3f}" for values in zip(*agreements, strict=True)) or "-"
    records = fmean(len(learner.site.data.train) for learner in finp.values())
    print(f"| {label} | {records:.0f} | {base:.2f} s | {own:.2f} s | {own / base:.1f} | {ranks} |", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=0)
    arguments, studies = read_arguments(__doc__, parser)
    print("| Model | Records a node | `fedavg` | `finp` | Ratio | Ranks: one-sided, two-sided |\n|" + " --- |" * 6)
    for study in ("uci-har", "cifar10"):
        if study in studies:
            measure(f"{study}, ReLU", studies[study] | {"seed": arguments.seed}, max(CHECKED_ROUNDS), CHECKED_ROUNDS)
    sources = {"watch": "watch"} | {study: settings["data"] for study, settings in studies.items()}
    for data, (label, settings) in BUILT_IN.items():
        if data in sources:
            common = {"data": sources[data], "nodes": 3, "mode": "leader", "seed": arguments.seed}
            measure(f"{data}, {label}", common | settings, 4)


if __name__ == "__main__":
    main()
