"""`rollback` on the folders that the loops really write. Both loops inherit this."""

import pytest
from listed_and_pruned import report
from recovery import SIXTH, THIRD, copy, flipping


class RolledBack:
    """Needs the fixture `loop`, a `Launches` whose runs have a straight one named "plain"."""

    @pytest.mark.full("it needs a run of its own")
    def test_a_run_that_was_rolled_back_goes_on_exactly(self, loop):
        run = copy(loop, "plain", "after-rollback")
        assert report("rollback", run)["outcome"] == "unchanged"
        assert report("check", run, "--all")["findings"] == []
        flipping(SIXTH)(run)
        shown = report("inspect", run)
        assert shown["parent"] == str(run / THIRD) and shown["consumed_samples"] > 0
        found = report("rollback", run)
        assert (found["iteration"], found["steps_lost"], found["ancestry_known"]) == (3, 3, True)
        assert loop.is_exact(loop.run("after-rollback", load=run), "plain", 4)
