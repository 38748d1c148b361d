"""Everything that needs a GPU, in one run with one report: `python -m benchmarks.gpu_check`.

The main process imports only the standard library, and gives all work to processes that it can stop. So the
report is written whatever crashes, hangs or is not installed.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
