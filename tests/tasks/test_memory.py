import resource
import zipfile

import numpy as np
import psutil
import pytest
from PIL import Image

from covey.errors import InputError
from covey.tasks.classify.encoding.features import Features
from covey.tasks.common import memory


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    """Puts this process in a made-up control group, whose parent leaves it so many more bytes."""

    def cgroup(room, line="0::/job/step", file="job/memory.max"):
        (tmp_path / "membership").write_text(f"3:cpu:/other\n{line}\n")
        (limit := tmp_path / "cgroups" / file).parent.joinpath("step").mkdir(parents=True)
        limit.write_text(f"{psutil.Process().memory_info().rss + room}\n")
        (limit.parent / "step" / limit.name).write_text("max\n")
        monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(memory, "CGROUPS", tmp_path / "cgroups")

    return cgroup


@pytest.mark.parametrize("layout", [(), ("4:memory:/job/step", "memory/job/memory.limit_in_bytes")], ids=["v2", "v1"])
def test_the_limit_of_a_control_group_above_counts(cgroup, layout):
    cgroup(10**8, *layout)
    memory.require_memory(10**7, "this", "use less")
    with pytest.raises(InputError, match=r"this would take 200 MB .* container or job; use less"):
        memory.require_memory(2 * 10**8, "this", "use less")


def test_the_address_space_limit_counts_even_for_a_mapped_file(monkeypatch):
    memory.require_memory(10**13, "this", "use less", mapped=True)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (psutil.Process().memory_info().vms + 10**8, -1))
    with pytest.raises(InputError, match="ulimit -v"):
        memory.require_memory(2 * 10**8, "this", "use less", mapped=True)


def test_a_table_of_many_categories_is_refused_before_any_node_is_encoded(load, cgroup, tmp_path, monkeypatch):
    cells = np.random.default_rng(0).integers(0, 100, (4000, 200)).astype(str)
    lines = ["y," + ",".join(f"c{number}" for number in range(200))]
    lines += [f"{number % 2},v" + ",v".join(row) for number, row in enumerate(cells)]
    (tmp_path / "wide.csv").write_text("\n".join(lines))
    cgroup(250 * 10**6)
    monkeypatch.delattr(Features, "encode")
    with pytest.raises(InputError, match=r"wide\.csv: 4,000 rows of 200 columns.* 320 MB.*'c\d+'.*classify.ignore"):
        load(tmp_path / "wide.csv", label="y", nodes=4)


def test_an_array_is_refused_by_its_header(load, tmp_path):
    np.savez(tmp_path / "huge.npz", y=np.arange(4))
    with zipfile.ZipFile(tmp_path / "huge.npz", "a") as file, file.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (10**7, 10**6)})
    with pytest.raises(InputError, match=r"huge\.npz: x, of shape .* would take 40,000\.0 GB"):
        load(tmp_path / "huge.npz")


def test_images_that_would_not_fit_are_refused_before_any_is_decoded(load, tmp_path, monkeypatch):
    for number in range(40):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.new("L", (4, 4), number).save(tmp_path / "ab"[number % 2] / f"{number}.png")
    monkeypatch.setattr(resource, "getrlimit", lambda _: (psutil.Process().memory_info().vms + 10**9, -1))
    with pytest.raises(InputError, match=r"40 images .* 2\.0 GB .*lower classify.image_size"):
        load(tmp_path, image_size=4096)
