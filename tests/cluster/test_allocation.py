"""Tasks with the environment that `srun` gives. test_slurm.py uses the real one."""

from support.clusters import SMALL, Environment, write_samples

OPTIONS = f"{SMALL} --data {{node}}.npz"


def srun(workplace, tasks, step, options=""):
    shared = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": str(step), "SLURM_STEP_NUM_TASKS": str(tasks), "PATH": ""}
    shared["SLURMD_NODENAME"] = "127.0.0.1"
    ranks = [Environment(shared | {"SLURM_PROCID": str(rank)}) for rank in range(tasks)]
    return [workplace.start(f"node run {options}", first=rank) for rank in ranks]


def test_tasks_find_each_other_and_fail_or_finish_together(workplace, status):
    workplace(f"init run --nodes 2 {OPTIONS}")
    assert status()["0"]["state"] == "not started"
    assert "srun" in workplace("node run --name 0", status=2).err
    assert "--ntasks" in srun(workplace, 1, 0)[0].wait(2).err

    write_samples(workplace.folder / "0.npz", 0, (0, 1))
    assert all("1.npz: no such file" in task.wait(2).err for task in srun(workplace, 2, 1))

    write_samples(workplace.folder / "1.npz", 1, (1, 2))
    for step, options in [(2, ""), (3, "--rounds 6")]:
        for task in srun(workplace, 2, step, options):
            task.wait()
    assert {node["state"] for node in status().values()} == {"finished"}
    workplace(f"run {OPTIONS} --rounds 6 --out alone")
    assert workplace.models() == workplace.models("alone")
    assert workplace.summary()["metrics"] == workplace.summary("alone")["metrics"]
