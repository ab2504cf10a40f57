"""Megatron-LM's own `pretrain`, from the installed wheel."""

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
from expectations import at_least, has_fault
from launches import Launches
from resumes import EXACT, FIXED, LOADER, STOCK, Runs, verified_in
from support import command, copy_megatron

CKPT_STEP = "legacy-ckpt-step-ignored"
OVERRIDE = "--override-opt-param-scheduler"


def new_runs(folder, adam="native", path=()):
    return Runs("megatron_lm_pretrain.py", "megatron.training.training", adam, folder, path)


@pytest.fixture(scope="module")
def has_train_state(release):
    return at_least(release, "0.21.0")  # 0.20.1 writes one, but resumes without it.


@pytest.fixture(scope="module")
def runs(tmp_path_factory, has_train_state):
    runs = new_runs(tmp_path_factory.mktemp("lm"))
    runs.save("plain", FIXED)
    runs.save("plain-stock", STOCK)
    runs.resume("fixed", "plain", FIXED)
    runs.resume("stock", "plain-stock", STOCK)
    runs.resume("loader", "plain", LOADER)
    runs.add_random_streams("torch_dist", "--dist-ckpt-optim-fully-reshardable")
    runs.add_random_streams("torch", "--ckpt-format", "torch")
    runs.resume("fewer-ranks", "torch_dist", FIXED, ranks=1)
    runs.save("often", FIXED, "--ckpt-format", "torch", "--save-interval", "1", "--ckpt-step", "2")
    runs.resume_latest("ckpt-step", "often", "often", CKPT_STEP, bad_checkpoints.AT_STEP_3)
    runs.save("decoupled", FIXED, "--decoupled-lr", "3e-3")
    runs.resume("override", "decoupled", FIXED, OVERRIDE)
    runs.resume("override-off", "decoupled", "override-erases-group-rates", OVERRIDE)
    same_run.add_runs(runs, same_run.IN_MEGATRON_LM)
    same_run.add_runs_on_text(runs)
    runs.save("own-loop", FIXED, habit="own_train")
    runs.resume("own-loop-fixed", "own-loop", FIXED)
    runs.resume("own-loop-epsilon", "own-loop", FIXED, "--norm-epsilon", "0.01")
    bad_checkpoints.add_runs(runs, "plain", has_train_state)
    flipped = bad_checkpoints.AT_STEP_3 | {"iter_*/*/model_optim_rng.pt": "flip"}
    runs.resume_latest("legacy-flip", "torch", "torch", FIXED, flipped)
    runs.resume_latest("legacy-flip-off", "torch", "torch", "legacy-files-read-unchecked", flipped)
    with runs:
        yield runs


class TestBadCheckpoints(bad_checkpoints.BadCheckpoints):
    @pytest.fixture
    def bad(self, runs):
        return runs


class TestAbsentParts(absent_parts.InMegatronLM):
    @pytest.fixture
    def loop(self, runs):
        return runs


class TestSameRun(same_run.SameRun, same_run.OnText):
    @pytest.fixture
    def same(self, runs):
        return runs


class TestSamplers(samplers.Samplers):
    OPTIONS = samplers.IN_MEGATRON_LM

    @pytest.fixture
    def loop(self, runs):
        return runs

    @pytest.fixture
    def is_faulty(self, release):
        return lambda fix: has_fault(fix, release)


@pytest.mark.full("tests/runtime/guard stands in")
def test_a_loop_of_the_jobs_own_is_not_held_to_megatrons_counters(runs):
    note = runs.note("own-loop-fixed")
    assert verified_in(note) & {"position", "data", "settings"} == {"settings"}
    assert "data (no loader of Megatron's feeds this job)" in note
    assert "epsilon is 0.01, was 1e-05" in runs.alarm("own-loop-epsilon", "settings")


def test_a_damaged_legacy_checkpoint_ends_the_job_with_an_error(runs):
    runs.check_caught("legacy-flip-off", "legacy-files-read-unchecked")
    assert runs.result("legacy-flip").endswith("The checkpoint could not be loaded.")
    (log,) = runs.folder.glob("legacy-flip-????????/0.log")
    assert "model_optim_rng.pt is damaged" in log.read_text()


def test_exact_with_the_import(runs):
    runs.check_verified("fixed")
    assert runs.warnings("plain") == []


def test_stock_trains_alike_and_cannot_resume(runs):
    assert runs.ranks("plain")[0]["steps"] == runs.ranks("plain-stock")[0]["steps"]
    assert "AssertionError in state_dict" in runs.verdict("stock")


def test_the_data_loader_fix_is_needed(runs, release):
    assert runs.verdict("loader") == (EXACT if at_least(release, "0.20.1") else {"random streams"})
    if not at_least(release, "0.20.1"):
        runs.check_caught("loader", LOADER)


@pytest.mark.parametrize("format", ["torch_dist", "torch"])
@pytest.mark.sample(format=["torch"])
def test_each_rank_gets_its_own_random_streams(format, runs, release):
    runs.check_random_streams(format, format == "torch" or not at_least(release, "0.20.1"))


@pytest.mark.full("tests/fixes/exact/test_rank_streams.py stands in")
def test_own_streams_survive_a_cached_plan_and_a_strict_parallel_load(runs, release):
    if at_least(release, "0.20.1"):
        pytest.skip("the loop saves each rank's itself")
    saving = "--ckpt-assume-constant-structure", "--async-save"
    strict = "--dist-ckpt-strictness", "raise_all"
    runs.check_own_shards("own", saving, ["--ckpt-fully-parallel-load"], strict)
    for option in ("--no-load-rng", "--finetune"):
        runs.resume(f"own{option}", "own", FIXED, option)
        assert not any("random state" in each for each in runs.warnings(f"own{option}"))


@pytest.mark.full("it needs four ranks")
def test_own_streams_go_back_to_their_tensor_parallel_rank(runs):
    """Hidden dropout is off, since uneven streams would part the copies of replicated weights."""
    options = "--tensor-model-parallel-size", "2", "--hidden-dropout", "0"
    runs.save("own-tp2", FIXED, *options, ranks=4, uneven=True)
    runs.resume("own-tp2-fixed", "own-tp2", FIXED)
    assert runs.verdict("own-tp2-fixed") == EXACT


def test_the_ckpt_step_fix_is_needed(runs, release):
    steps_left = len(runs.ranks("ckpt-step")[0]["steps"])
    assert steps_left == (4 if at_least(release, "0.21.0") else 3)
    if steps_left == 3:
        runs.check_caught("ckpt-step", CKPT_STEP)


def test_an_override_keeps_a_decoupled_rate(runs, release):
    runs.check_verified("override")
    if at_least(release, "0.20.1"):
        assert runs.verdict("override-off") >= {"learning rate", "weights"}
        runs.check_caught("override-off", "override-erases-group-rates")


@pytest.mark.full("Bridge stands in")
def test_offload_is_exact_with_the_import(tmp_path, release):
    runs = new_runs(tmp_path, "fused")
    offload = "--optimizer-cpu-offload", "--optimizer-offload-fraction", "0.5"
    runs.save("straight", FIXED, "--use-precision-aware-optimizer", *offload)
    runs.resume("fixed", "straight", FIXED)
    runs.resume("stock", "straight", STOCK)
    with runs:
        runs.check_verified("fixed")
        assert (runs.verdict("stock") == EXACT) == at_least(release, "0.21.0")


@pytest.mark.full("it needs a run on two ranks of its own")
def test_another_number_of_ranks_loads_with_a_warning(runs, release):
    if at_least(release, "0.20.1"):  # These leave the random state out themselves.
        assert runs.warnings("fewer-ranks") == []
    else:
        (warning,) = runs.warnings("fewer-ranks")
        assert "of 2 ranks, and the job has 1" in warning


@pytest.mark.full("it imports the loop again")
def test_a_patched_tree_is_exact_with_the_plugin_off(megatron_root, tmp_path):
    tree = copy_megatron(megatron_root, tmp_path / "tree")
    assert command("patch", tree).returncode == 0
    runs = new_runs(tmp_path, path=[tree])
    runs.save("straight", STOCK, ranks=2, uneven=True)
    runs.resume("resumed", "straight", STOCK)
    with runs:
        assert runs.verdict("resumed") == EXACT


class TestRerunsAndChoices(reruns.Reruns, chosen_and_deleted.InMegatronLM):
    @pytest.fixture
    def loop(self, runs):
        return Launches(runs, is_bridge=False)


class TestRecovery(recovery.Recovery, listed_and_pruned.ListedAndPruned, rolled_back.RolledBack):
    @pytest.fixture
    def loop(self, runs):
        return Launches(runs, is_bridge=False)


@pytest.mark.full("it imports the loop again")
def test_nothing_of_a_failed_load_stays_in_other_optimizers(tmp_path):
    aware = "--use-precision-aware-optimizer"
    offload = aware, "--optimizer-cpu-offload", "--optimizer-offload-fraction", "0.5"
    reshardable = "--dist-ckpt-optim-fully-reshardable", "--ckpt-fully-parallel-load"
    with new_runs(tmp_path, "fused") as runs:
        loop = Launches(runs, is_bridge=False)
        for name, words in (("aware", [aware]), ("offload", offload), ("gathered", reshardable)):
            straight = loop.run(name, *words, ranks=2)
            run = recovery.copy(loop, straight, name, recovery.flipping(recovery.SIXTH))
            label = recovery.requeue(loop, f"{name}-recovered", run, *words, ranks=2)
            assert loop.is_exact(label, straight, 4) and recovery.recovery_in(loop, label), name


class TestOtherLayouts(other_layouts.OtherLayouts):
    @pytest.fixture
    def loop(self, runs):
        return Launches(runs, is_bridge=False)


class TestRequeues(requeues.Requeues):
    @pytest.fixture
    def loop(self, runs):
        return Launches(runs, is_bridge=False)
