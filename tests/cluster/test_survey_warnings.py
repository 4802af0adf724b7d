"""What the surveys find reaches those who run `covey survey` and `covey agree`."""

import json

import numpy as np

from support.clusters import addresses


def test_a_site_hears_of_its_own_cells_and_the_operator_of_other_units(workplace):
    workplace("init run --data {node}.npz --hosts", ",".join(addresses(3)))
    for node in range(3):
        x = np.random.default_rng(node).normal(70, 10, (200, 1)) * (1000 if node == 2 else 1)
        x[0] = 1e20 if node == 0 else x[0]
        np.savez(workplace.folder / f"{node}.npz", x=x, y=np.arange(200) % 2)
        said = workplace(f"survey run --name {node} --out {node}.json").err
        assert ("1e+20 in row 1" in said) == (node == 0)
    assert "warning: node 2: column 'x[:, 0]' seems to be in other" in workplace("agree run 0.json 1.json 2.json").err

    older = workplace.folder / "0.json"
    older.write_text(json.dumps(json.loads(older.read_text()) | {"format": 1}))
    assert "from an older Covey" in workplace("agree run 0.json 1.json 2.json", status=2).err
