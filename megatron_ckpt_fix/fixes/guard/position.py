from ...engine.fix import After, Edit, Fix, Passage, Place

_LM = "megatron.training.training"


def _in_megatron_lm(counters: str, *counting: str) -> After:
    """`counting` shows that `train` keeps these counters current."""
    return After(
        Place(_LM, "pretrain"),
        anchor="print_rank_0('done with setup ...')",
        code=f"guarded_loop = announce_lm_loop(train, args, {counters}, train_data_iterator)",
        uses=("guard.loop_hooks.announce_lm_loop",),
        passages=(Passage(Place(_LM, "train"), counting),),
    )


FIX = Fix(
    name="guard-position",
    title="Check that a training loop resumes at the position that it saved",
    symptom="Megatron-LM or Megatron-Bridge resumes at another iteration, or with another number "
    "of consumed samples, and gives no warning.",
    cause="The position is stored apart from the state. The fix shows the guard the loop's "
    "counters, once, before the loop starts.",
    upstream="Release 0.21.0 has no such check.",
    shown_by="test_the_position_is_compared_only_with_its_fix",
    needs=("guard", "guard-settings"),
    edits=(
        Edit.of(
            _in_megatron_lm(
                "args", "args.curr_iteration = iteration", "args.consumed_train_samples += ..."
            ),
            _in_megatron_lm(
                "train_state",
                "iteration = train_state.iteration",
                "train_state.consumed_train_samples += ...",
            ),
        ),
        Edit.of(
            After(
                Place("megatron.bridge.training.train", "train"),
                anchor="config: ConfigContainer = global_state.cfg",
                code="guarded_loop = announce_bridge_loop(global_state, train_data_iterator)",
                uses=("guard.loop_hooks.announce_bridge_loop",),
            )
        ),
    ),
)
