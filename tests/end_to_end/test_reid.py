import csv
import json
import shutil

import pytest
import torch
from safetensors.torch import load, load_file

from covey.evaluation.comparison.sweep import read_comparison
from support.crowds import SMALL, SMALL_OPTIONS, TINY, crowd, market, sites
from support.federation import Federation
from support.pages import Page
from support.wiretap import everything_sent, tap

RUN = f"run {SMALL_OPTIONS} --method fedarks --data sites/{{node}} --out run"


def piece(tensor):
    flat = tensor.detach().flatten()
    return flat[len(flat) // 3 :][:16].numpy().tobytes()


def test_only_the_shared_branch_leaves_a_node_and_the_rest_survives_a_restart_and_new_leaders(workplace):
    data = sites(workplace.folder, "012")
    steady = "--set optimiser.schedule=constant --set leader.rotate_every=1"
    workplace(f"{RUN} --rounds 2 {steady}", first=tap)
    workplace("resume run --rounds 4", first=tap)
    assert len({event["leader"] for event in workplace.events(0)}) > 1
    sent = everything_sent(workplace.folder)

    settings = {"nodes": 3, "rounds": 4, "batch_size": 8, "optimiser": {"schedule": "constant"}}
    straight = Federation(task="reid", method="fedarks", model=TINY, data=data, tables={"reid": SMALL}, **settings)
    for _ in range(4):
        straight.step()
        assert piece(straight.outcomes["0"].weights.tensors["backbone.3.weight"]) in sent
        for site in map(straight.site, "012"):
            images = site.data.train.pixels(torch.arange(len(site.data.train)))
            secrets = [*site.private.parameters(), *site.memory.values(), *images[:, 0, :4], *site.model(images)]
            assert not any(piece(secret) in sent for secret in secrets)
    for node, stored in workplace.models().items():
        torch.testing.assert_close(load(stored), straight.learners[node].state_dict(), rtol=0, atol=0)
        assert all(name.startswith(("backbone.", "neck.")) for name in load(stored))
        kept = load_file(max(workplace.run().node(node).path.glob("checkpoint-*"))).values()
        for tensor in straight.site(node).private.state_dict().values():
            assert any(torch.equal(tensor, other) for other in kept if other.dtype == tensor.dtype)
    models = 2 * (3 - 1) * 4 * straight.experiment.first.layout.size
    assert models <= len(sent) < models + 100_000
    assert b"classifier" not in sent and b"projections" not in sent and b".png" not in sent


def test_a_run_learns_and_is_scored_put_to_work_and_reported_on_an_unseen_site(workplace):
    sites(workplace.folder)
    market(workplace.folder / "unseen", test=range(11, 41))
    told = workplace(f"{RUN} --rounds 6 --lr 0.01 --set reid.steps=12").err
    assert "sites/a: there are no keypoints, so the body parts are horizontal bands" in told
    workplace(f"{RUN}-0 --rounds 1 --epochs 0")
    trained, untrained = (json.loads(workplace(f"evaluate {run} --data unseen --json").out) for run in ("run", "run-0"))
    assert list(trained) == ["map", "rank1", "rank5", "rank10", "round"] and trained["map"] > untrained["map"] + 0.1

    workplace("report run")
    page = Page(workplace.folder / "run/report.html")
    assert "Knowledge Selection" in page.text and "Where the model looks" in page.text and "missing" not in page.text

    shutil.rmtree(workplace.folder / "sites")
    assert "wrote 60 predictions" in workplace("predict run unseen --out all.csv --set reid.top=3").out
    shutil.copy(workplace.folder / "unseen/bounding_box_test/0017_c2s1_000001_01.png", workplace.folder / "=who.png")
    assert "reid.gallery=FOLDER" in workplace("predict run =who.png --out one.csv", status=2).err
    workplace("predict run =who.png --out one.csv --set reid.gallery=unseen/bounding_box_test")
    everyone, one = (
        list(csv.DictReader((workplace.folder / f).read_text().splitlines())) for f in ("all.csv", "one.csv")
    )
    assert len(everyone) == 180 and [row["rank"] for row in one] == [str(rank) for rank in range(1, 11)]
    assert (one[0]["query"], one[0]["gallery"]) == ("'=who.png", "0017_c2s1_000001_01.png")
    assert [float(row["distance"]) for row in one] == sorted(float(row["distance"]) for row in one)


def test_each_site_is_left_out_in_turn_and_scored_as_evaluate_scores_it(workplace):
    sites(workplace.folder)
    command = f"compare {SMALL_OPTIONS} --data sites/{{node}} --rounds 2 --seeds 1 --out bench --methods local"
    table = workplace(f"{command} --hold-out all").out
    rows = read_comparison(workplace.folder / "bench")
    assert [row["labels"]["held out"] for row in rows] == ["a", "b", "c"]
    run = f"bench/{rows[1]['runs'][0]}"
    assert list(workplace.summary(run)["nodes"]) == ["a", "c"]
    scores = [json.loads(workplace(f"evaluate {run} --data sites/b --node {n} --json").out)["map"] for n in "ac"]
    assert rows[1]["mean"]["map"] == pytest.approx(sum(scores) / 2) and scores[0] != scores[1]
    assert workplace(f"{command} --hold-out all").out == table
    assert "there is no site 'd'" in workplace(f"{command} --hold-out a,d", status=2).err
    crowd(workplace.folder / "sites/d", [1])
    assert "sites/d" in workplace(f"{command} --hold-out d", status=2).err


@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs CUDA")
def test_fedarks_trains_resumes_and_is_scored_on_a_gpu_as_on_the_cpu(workplace):
    sites(workplace.folder)
    market(workplace.folder / "unseen", test=range(11, 41))
    workplace(f"{RUN} --rounds 2 --device cuda")
    workplace("resume run --rounds 3")
    on_gpu, on_cpu = (workplace(f"evaluate run --data unseen --json --device {name}").out for name in ("cuda", "cpu"))
    assert json.loads(on_gpu) == pytest.approx(json.loads(on_cpu), abs=0.02)
    assert "wrote 60 predictions" in workplace("predict run unseen --out all.csv --device cuda").out
