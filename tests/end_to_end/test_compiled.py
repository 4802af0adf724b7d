import numpy as np

NETS = '''
import torch
from torch import nn


def plain(inputs, classes):
    return nn.Sequential(nn.Sequential(nn.Linear(inputs, 8), nn.ReLU()), nn.Linear(8, classes))


def compiled(inputs, classes):
    """In each of the three ways."""
    model = plain(inputs, classes)
    model[0].compile()
    model[0](torch.zeros(1, inputs))
    model[1] = torch.compile(model[1], fullgraph=True)
    return torch.compile(model)
'''


def test_a_compiled_model_trains_and_predicts_as_the_plain_one_does(workplace):
    inputs = np.random.default_rng(0).normal(size=(300, 5))
    np.savez(workplace.folder / "rows.npz", x=inputs, y=(inputs[:, 0] > 0) * 1)
    (workplace.folder / "nets.py").write_text(NETS)
    predictions = {}
    for name in ("plain", "compiled"):
        command = workplace(f"run --data rows.npz --model nets.py:{name} --nodes 2 --rounds 4 --lr 0.5 --out {name}")
        assert ("without compiling" in command.out + command.err) == (name == "compiled")
        workplace(f"predict {name} rows.npz --out {name}.csv")
        predictions[name] = np.loadtxt(workplace.folder / f"{name}.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(predictions["compiled"], predictions["plain"], atol=1e-3)
    assert "accuracy 0.9" in workplace("evaluate compiled --data rows.npz").out
