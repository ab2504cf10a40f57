from ...engine.fix import After, Before, Edit, Fix, Marker, Place
from .._places import LOAD, MERGE_OWN, SAVE, SPLIT, TAKES_GROUP, distributed_optimizer

# From 0.14.0, every rank has the same optimizers and groups, some of them empty.
_RANKS_AGREE = Marker(
    Place("megatron.core.optimizer.__init__", "_get_param_groups"),
    "for keys in gathered_params_key: ...",
)


def _fitting(group: str, given: str = "") -> Before:
    return Before(
        LOAD,
        anchor=MERGE_OWN,
        code=f"""
            use_stored_prefixes(
                sharded_state_dict, nonpersistent_state_dict, common_state_dict, checkpoint_dir
            )
            fit_chains(
                common_state_dict, sharded_state_dict, validate_access_integrity{group}
            )
        """,
        uses=("exact.chain_keys.use_stored_prefixes", "exact.chain_shapes.fit_chains"),
        given=given,
    )


FIX = Fix(
    name="chain-shaped-like-rank-0",
    title="Load into a chain of optimizers that differs from the saved one",
    symptom="After a change to or from an expert-parallel size of 1, a load fails with `Expected 2 "
    "entries in state dict, but got 4`, with `KeyError: 'optimizer'`, or on a missing key that "
    "differs by `chained_0.`. A checkpoint from 0.13.1 fails likewise on its own layout, if one "
    "pipeline stage has no experts.",
    cause="Expert parallelism adds a second optimizer. The settings of one optimizer are stored "
    "flat, those of several by position, and the keys of several may get a prefix. On 0.13.1 the "
    "number also differs between stages, and only the first stage's settings are stored.",
    upstream="Present in 0.21.0. From 0.14.0, all stages have the same optimizers, and "
    "`chained_optim_avoid_prefix` leaves out the prefix.",
    reports=("https://github.com/verl-project/verl/issues/3164",),
    shown_by="expert-size-changes",
    edits=(
        Edit.of(_fitting(", process_group", TAKES_GROUP), _fitting("")),
        Edit.of(
            After(
                distributed_optimizer("sharded_state_dict"),
                anchor="state_dict['param_state_sharding_type'] = sharding_type",
                code="mark_if_idle(self, state_dict)",
                uses=("exact.chain_keys.mark_if_idle",),
            )
        ),
        Edit.of(
            Before(
                SAVE,
                anchor=SPLIT,
                code="""
                    all_reduce_prefixes(sharded_state_dict)
                    chain_paths = list(chains_in(sharded_state_dict))
                """,
                uses=("exact.chain_keys.all_reduce_prefixes", "exact.chains.chains_in"),
            ),
            unless=_RANKS_AGREE,
        ),
        Edit.of(
            After(
                SAVE,
                anchor=SPLIT,
                code="all_reduce_chains(state_dict, chain_paths)",
                uses=("exact.chain_shapes.all_reduce_chains",),
            ),
            unless=_RANKS_AGREE,
        ),
    ),
)
