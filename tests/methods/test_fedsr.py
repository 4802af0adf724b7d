import math
from pathlib import Path

import pytest
import torch

from covey.errors import InputError
from covey.methods.base import Update
from covey.methods.fedsr import FedSr
from support.footage import video_federation
from support.toys import same_models, toy

RECURRENT = f"{Path(__file__).parents[2]}/examples/recurrent_vsr.py:Recurrent"


def test_the_contrastive_term():
    own, common, previous = torch.tensor([[[1.0, 0]], [[0.6, 0.8]], [[0.8, 0.6]]])
    toward, away = math.exp(0.6 / 0.07), math.exp(0.8 / 0.07)
    assert float(FedSr().contrast(own, common, previous)) == pytest.approx(-0.1 * math.log(toward / (toward + away)))


@pytest.mark.parametrize(("round", "along", "against"), [(1, 0.25, 0.75), (2, 0.880797, 0.119203)])
def test_each_tensor_is_weighed_by_its_likeness_to_the_last_global_one(round, along, against):
    federation = toy("fedsr", task="Line", nodes=2)
    start = federation.experiment.first
    same, flipped = start.clone(), start.clone()
    flipped.tensors["weight"].neg_()
    flipped.tensors["bias"].mul_(3)
    outcome = federation.learners["0"].combine(round, iter([Update("0", same, 10), Update("1", flipped, 30)]))
    torch.testing.assert_close(outcome.weights.tensors["weight"], (along - against) * start.tensors["weight"])
    torch.testing.assert_close(outcome.weights.tensors["bias"], (2.5 if round == 1 else 2) * start.tensors["bias"])
    assert sum(outcome.used.values()) == pytest.approx(1)


@pytest.mark.parametrize("model", ["tiny", RECURRENT])
def test_the_previous_model_steers_training_and_survives_a_restart(tmp_path, model):
    straight = video_federation(tmp_path, "fedsr", model=model).run()
    assert same_models(straight, video_federation(tmp_path, "fedsr", model=model).step().restart().run())
    forgetful = video_federation(tmp_path, "fedsr", model=model).step()
    forgetful.site("0").memory.clear()
    assert not same_models(straight, forgetful.run())


def test_a_model_with_no_layer_to_represent_it_is_refused():
    with pytest.raises(InputError, match="convolution or a linear layer"):
        toy("fedsr", task="Point")
