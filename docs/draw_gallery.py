"""Draw the pictures of the manual and the README from the code that their pages show.

Each Python block is run, and the figure that it leaves is saved under the name of the image that follows
it. Run `python docs/draw_gallery.py [folder]`; the folder is docs/images by default.
"""

import contextlib
import io
import re
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from PIL import Image

DOCS = Path(__file__).resolve().parent
PAGES = ("tutorial.md", "gallery.md", "tying.md", "plots.md", "../README.md")
BLOCK = re.compile(r"```python\n(.*?)```\n(?:\n!\[[^\]]*\]\((?:docs/)?images/([\w-]+\.png)\))?", re.DOTALL)


def examples(page):
    """`(code, image name)` for each Python block. The name is empty if no image follows."""
    return BLOCK.findall((DOCS / page).read_text(encoding="utf-8"))


def save(figure, path):
    """Save with a palette, which makes the file about a third of the size."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=90, bbox_inches="tight")
    Image.open(buffer).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, optimize=True)


def main(folder):
    plt.switch_backend("agg")
    folder.mkdir(parents=True, exist_ok=True)
    for page in PAGES:
        namespace = {}
        for code, name in examples(page):
            exec(compile(code, page, "exec"), namespace)
            if name:
                save(plt.gcf(), folder / name)
                print(folder / name)
            plt.close("all")


if __name__ == "__main__":
    images = Path(sys.argv[1]).resolve() if len(sys.argv) > 1 else DOCS / "images"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # some blocks write files
        main(images)
