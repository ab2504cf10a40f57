"""What lies where in a bundle's folder, and in the scratch folder of a run."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

MANIFEST = "bundle.json"
WHEELS = "wheels"  # What is under test. They come before the machine's own packages.
FALLBACKS = "fallbacks"  # Wheels that are used only where the machine has no working package.
LOOP = "megatron_lm_pretrain.py"

PACKAGES = "packages"  # In the scratch folder, beside a folder for each step.
