import subprocess
import sys
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"


def test_the_table_of_operators_is_current():
    command = [sys.executable, DOCS / "generate_operators.py"]
    page = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    remedy = "Run: python docs/generate_operators.py > docs/operators.md"
    assert (DOCS / "operators.md").read_text() == page, remedy
