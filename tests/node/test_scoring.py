import pytest
import torch

from support.federation import Federation
from support.processes import TOY


@pytest.mark.parametrize("method", ["trust", "murmura", "ubar"])
def test_a_nodes_one_model_scores_all_its_neighbours(method):
    federation = Federation(task=f"{TOY}:Gated", method=method, nodes=6, epochs=1).step()
    learner, passes = federation.learners["0"], []
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: passes.append(module)):
        learner.combine(2, iter(federation.updates.values()))
    assert passes.count(learner.site.model) > 2
    assert set(passes) <= set(learner.site.model.modules())
