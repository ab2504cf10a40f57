"""Megatron-Bridge's own `pretrain`, on the installed megatron-core."""

import importlib.metadata
import json
from pathlib import Path

import absent_parts
import bad_checkpoints
import chosen_and_deleted
import listed_and_pruned
import other_layouts
import pytest
import recovery
import requeues
import reruns
import rolled_back
import same_run
import samplers
from expectations import IN_BRIDGE, at_least, bridge_has_fault, has_fault
from launches import Launches
from resumes import EXACT, FIXED, LOADER, STOCK, Runs, verified_in
from support import command, copy_megatron, snapshot

BRIDGE = importlib.metadata.distribution("megatron-bridge")
ROUNDING = "bridge-rounds-offload-masters"
FAULTS = {fix: bridge_has_fault(fix, BRIDGE.version) for fix in IN_BRIDGE}


def new_runs(adam, folder, path=()):
    return Runs("bridge_pretrain.py", "megatron.bridge.training.train", adam, folder, path)


@pytest.fixture(scope="module")
def native(tmp_path_factory):
    runs = new_runs("native", tmp_path_factory.mktemp("native"))
    runs.save("plain", FIXED)
    runs.save("plain-stock", STOCK)
    runs.resume("fixed", "plain", FIXED)
    runs.resume("stock", "plain-stock", STOCK)
    runs.resume("loader", "plain", LOADER)
    runs.add_random_streams("uneven")
    same_run.add_runs(runs, same_run.IN_BRIDGE)
    runs.save("batch", FIXED, "dataset.dataloader_type='batch'", ranks=2)
    runs.resume("batch-fewer", "batch", FIXED, ranks=1)
    bad_checkpoints.add_runs(runs, "plain", has_train_state=True)
    with runs:
        yield runs


@pytest.fixture(scope="module")
def offloaded(tmp_path_factory):
    runs = new_runs("fused", tmp_path_factory.mktemp("offloaded"))
    for fraction in ("1.0", "0.5"):
        runs.save(fraction, FIXED, "--offload", fraction)
        runs.resume(f"{fraction}-fixed", fraction, FIXED)
    runs.resume("stock", "0.5", STOCK)
    runs.resume("rounding", "0.5", ROUNDING)
    if FAULTS[ROUNDING]:
        runs.resume("weights-only", "0.5", FIXED, "--finetune")
        runs.resume("weights-only-stock", "0.5", STOCK, "--finetune")
    with runs:
        yield runs


@pytest.mark.full("Megatron-LM stands in")
class TestBadCheckpoints(bad_checkpoints.BadCheckpoints):
    @pytest.fixture
    def bad(self, native):
        return native

    @pytest.fixture
    def has_train_state(self):
        return True


@pytest.mark.full("Megatron-LM stands in")
class TestAbsentParts(absent_parts.InBridge):
    @pytest.fixture
    def loop(self, native):
        return native


class TestSameRun(same_run.SameRun):
    @pytest.fixture
    def same(self, native):
        return native


class TestSamplers(samplers.Samplers):
    OPTIONS = samplers.IN_BRIDGE

    @pytest.fixture
    def loop(self, native):
        return native

    @pytest.fixture
    def is_faulty(self):
        return FAULTS.get


@pytest.mark.full("it needs a run on two ranks of its own")
def test_the_loader_for_fine_tuning_reads_the_same_samples_on_fewer_ranks(native):
    assert "data" in verified_in(native.ranks("batch-fewer")[0]["notes"][-1])


def test_exact_with_the_import(native):
    native.check_verified("fixed")
    assert native.warnings("plain") == []


def test_stock_trains_alike_and_cannot_resume(native):
    assert native.ranks("plain")[0]["steps"] == native.ranks("plain-stock")[0]["steps"]
    assert "AssertionError in state_dict" in native.verdict("stock")


def test_the_data_loader_fix_is_needed(native):
    assert native.verdict("loader") == ({"random streams"} if FAULTS[LOADER] else EXACT)
    if FAULTS[LOADER]:
        native.check_caught("loader", LOADER)


@pytest.mark.full("Megatron-LM stands in")
def test_each_rank_gets_its_own_random_streams(native):
    native.check_random_streams("uneven", not at_least(BRIDGE.version, "0.8.0"))


@pytest.mark.full("tests/fixes/exact/test_rank_streams.py stands in")
@pytest.mark.skipif(at_least(BRIDGE.version, "0.8.0"), reason="it saves each rank's itself")
def test_own_streams_survive_a_cached_plan_and_a_strict_parallel_load(native):
    saving = ["checkpoint.ckpt_assume_constant_structure=True"]
    strict = ["checkpoint.dist_ckpt_strictness='raise_all'"]
    native.check_own_shards("own", saving, ["checkpoint.fully_parallel_load=True"], strict)


@pytest.mark.parametrize("fraction", ["1.0", "0.5"])
@pytest.mark.sample(fraction=["0.5"])
def test_offload_is_exact_with_the_import(fraction, offloaded):
    offloaded.check_verified(f"{fraction}-fixed")


def test_offload_drifts_on_stock(offloaded):
    if at_least(BRIDGE.version, "0.8.0"):
        assert offloaded.verdict("stock") == EXACT
    else:
        assert offloaded.verdict("stock") >= {"weights", "steps"}


def test_the_rounding_fix_is_needed(offloaded):
    if FAULTS[ROUNDING]:
        assert offloaded.verdict("rounding") >= {"master weights"}
        offloaded.check_caught("rounding", ROUNDING)
    else:
        assert offloaded.verdict("rounding") == EXACT


@pytest.mark.skipif(not FAULTS[ROUNDING], reason="the fix leaves this release alone")
@pytest.mark.full("it needs two runs of its own")
def test_a_load_of_weights_alone_still_refreshes_the_masters(offloaded):
    ours, stock = offloaded.ranks("weights-only"), offloaded.ranks("weights-only-stock")
    assert ours[0]["steps"] == stock[0]["steps"] != offloaded.ranks("0.5")[0]["steps"]
    assert ours[0]["warnings"] == [] and "weights-only load verified" in ours[0]["notes"][0]


def test_doctor_tells_what_a_job_will_see(native, release):
    states = json.loads(command("doctor", "--json").stdout)["fixes"]
    in_job = native.ranks("fixed")[0]["status"]
    for fix, is_in_bridge in FAULTS.items():
        is_needed = is_in_bridge or has_fault(fix, release)  # Megatron-LM may be installed too.
        assert states[fix] == ("applied" if is_needed else "fixed-upstream")
        assert in_job[fix] == states[fix]


@pytest.mark.full("it imports the loop again")
def test_a_patched_bridge_speaks_to_the_guard_of_a_patched_core(megatron_root, tmp_path):
    roots = {"bridge": Path(BRIDGE.locate_file("")), "core": megatron_root}
    trees = [copy_megatron(root, tmp_path / name) for name, root in roots.items()]
    assert [command("patch", tree).returncode for tree in trees] == [0, 0]
    runs = new_runs("native", tmp_path, trees)
    runs.save("straight", STOCK)
    runs.resume("resumed", "straight", STOCK)
    runs.resume("ended", "straight", STOCK, "train.skip_train=True")
    with runs:
        runs.check_verified("resumed")
        assert "resume verified" in runs.note("ended")


@pytest.mark.full("it imports the loop again")
def test_bridge_patched_alone_runs_on_an_unpatched_core(tmp_path):
    tree = copy_megatron(Path(BRIDGE.locate_file("")), tmp_path / "tree", bytecode=False)
    stock = snapshot(tree)
    done = command("patch", tree, "--json")
    states = {fix: "patched" if has else "fixed-upstream" for fix, has in FAULTS.items()}
    assert json.loads(done.stdout)["fixes"] == states
    patched = copy_megatron(tree, tmp_path / "patched")
    assert command("patch", tree, "--reverse").returncode == 0 and snapshot(tree) == stock

    runs = new_runs("fused", tmp_path, [patched])
    runs.save("straight", STOCK, ranks=2, uneven=True)
    runs.resume("resumed", "straight", STOCK)
    with runs:
        assert runs.verdict("resumed") == EXACT


@pytest.mark.full("Megatron-LM stands in")
class TestRerunsAndChoices(reruns.Reruns, chosen_and_deleted.InBridge):
    @pytest.fixture
    def loop(self, native):
        return Launches(native, is_bridge=True)


class TestRecovery(recovery.Recovery, listed_and_pruned.ListedAndPruned, rolled_back.RolledBack):
    @pytest.fixture
    def loop(self, native):
        return Launches(native, is_bridge=True)


class TestOtherLayouts(other_layouts.OtherLayouts):
    @pytest.fixture
    def loop(self, native):
        return Launches(native, is_bridge=True)

    @pytest.mark.skipif(not at_least(BRIDGE.version, "0.6.2"), reason="the example has no experts")
    def test_expert_parallelism_ends_without_the_random_state(self, loop):
        fix, source = "bridge-rng-bound-to-layout", other_layouts.run(loop, "moe ep2")
        fixed, unfixed = (other_layouts.run(loop, "moe dp2", source, off) for off in (FIXED, fix))
        notes = loop.runs.ranks(fixed)[0]["notes"]
        assert len(loop.steps(fixed)[0]) == 3 and "RNG (another layout)" in notes[-1]
        assert any("so it is not restored" in note for note in notes) == FAULTS[fix]
        assert ("rng_state/shard_" in str(loop.runs.result(unfixed))) == FAULTS[fix]

    @pytest.mark.full("it needs a further job")
    @pytest.mark.skipif(not at_least(BRIDGE.version, "0.6.2"), reason="the example has no experts")
    def test_with_the_same_experts_the_random_state_is_restored(self, loop):
        resumed = other_layouts.run(loop, "moe ep2", other_layouts.run(loop, "moe ep2"))
        assert "RNG" in verified_in(loop.runs.ranks(resumed)[0]["notes"][-1])


class TestRequeues(requeues.Requeues):
    @pytest.fixture
    def loop(self, native):
        return Launches(native, is_bridge=True)
