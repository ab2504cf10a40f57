"""Pretrained weights through Megatron-Bridge's `AutoBridge`, trained on real text."""

from huggingface_hub import snapshot_download
from resumes import EXACT, FIXED, STOCK, Runs
from support import REPOSITORY

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_exact_with_the_import(tmp_path):
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    runs = Runs("bridge_finetune.py", "megatron.bridge.training.train", "native", tmp_path)
    runs.save("straight", FIXED, "--model", folder, "--text", str(REPOSITORY / "LICENSE"))
    runs.resume("fixed", "straight", FIXED)
    runs.resume("stock", "straight", STOCK)
    with runs:
        losses = runs.ranks("straight")[0]["losses"]
        print("losses:", losses)
        assert losses[0] < 5, "random weights would give ln(49152), which is 10.8"
        assert runs.verdict("fixed") == EXACT
        assert runs.warnings("fixed") == []
        assert "AssertionError in state_dict" in runs.verdict("stock")
