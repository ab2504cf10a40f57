"""The other end of `support.Jobs`: one line of JSON in for each job, and one line out."""

import gc
import json
import os
import signal
import sys
import traceback

from megatron_ckpt_fix import status

# Import this module before Megatron, whose own output must not be taken for an answer.
_answers = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)


def serve(run):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the ranks are ended too.
    status()  # Reads Megatron's source here, instead of in every rank.
    gc.freeze()  # Megatron calls gc.collect(), which would copy every page into each rank.
    for line in sys.stdin:
        try:
            answer = json.dumps([run(json.loads(line)), None])
        except Exception:
            answer = json.dumps([None, traceback.format_exc()])
        print(answer, file=_answers, flush=True)
