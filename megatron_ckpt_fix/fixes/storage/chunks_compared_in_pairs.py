from ...engine.fix import After, Edit, Fix, Marker, Place
from .._places import TORCH_STRATEGY


def _on_grids(planner: str) -> After:
    return After(
        Place(TORCH_STRATEGY, f"{planner}.__init__"),
        anchor="super().__init__(*args, **kwargs)",
        code="plan_on_grids(self)",
        uses=("storage.speed.planners.plan_on_grids",),
    )


FIX = Fix(
    name="chunks-compared-in-pairs",
    title="Check and match a tensor's chunks on their grid",
    symptom="With many experts, the time to plan a save or a load grows with the square of the "
    "number of shards.",
    cause="torch looks for overlaps along one axis at most, and compares in pairs all the chunks "
    "that share a stretch of it. It does so to validate a save, and to find what a load must read.",
    upstream="Partly present in 0.21.0, which validates a save on the grid, and leaves the load "
    "to torch.",
    shown_by="test_chunks_are_not_compared_in_pairs",
    edits=(
        Edit.of(
            _on_grids("MCoreSavePlanner"),
            unless=Marker(
                Place(TORCH_STRATEGY, "MCoreSavePlanner._create_global_plan"),
                "validation_errors = validate_global_plan(global_plan, metadata)",
            ),
        ),
        Edit.of(_on_grids("MCoreLoadPlanner")),
    ),
)
